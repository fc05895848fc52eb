#include "cc/server/dispatcher.h"

namespace tf_ps {
namespace {

// A request that waits for the write lock or the disk holds a thread, so there must be about one
// for each worker.
constexpr size_t kMostThreads = 512;
constexpr double kLongestTick = 0.25;

}  // namespace

Dispatcher::Dispatcher(std::shared_ptr<const HostedTables> tables, std::shared_ptr<Journal> journal,
                       std::shared_ptr<RequestStats> stats, Limits limits)
    : tables_(std::move(tables)),
      journal_(std::move(journal)),
      term_(journal_ ? journal_->backups() : nullptr),
      stats_(std::move(stats)),
      limits_(limits),
      sessions_([this](RequestPtr request) { Resume(std::move(request)); }),
      sync_steps_(limits.hold_seconds),
      committer_(*tables_, sessions_, journal_.get()),
      loop_(EventLoop::Make(kMostThreads)),
      timer_(*loop_, [this] { Tidy(); }) {
  if (journal_) {
    journal_->WithSessionState([&](const SessionState& state) {
      for (const std::string_view record : state.sessions()) sessions_.Restore(record);
      // One that is refused is left over from a step that was given up.
      for (const std::string_view piece : state.pieces()) {
        Attempt([&] { sync_steps_.AddPiece(PushOf(CopyOf(piece))); });
      }
    });
  }
  timer_.Every(std::min(limits.hold_seconds / 4, kLongestTick));
}

void Dispatcher::Enter() {
  if (under_way_++ < limits_.requests) return;
  Leave();
  throw Error(Code::kUnavailable,
              "With --max-requests " + std::to_string(limits_.requests) + ", this server is busy",
              Reason::kBusy);
}

// All places could be held by requests that wait for this very push.
void Dispatcher::Admit(const Request& request) {
  const ReceivedPush* push = request.NextPush();
  const size_t busy = under_way_;
  const bool frees_others = busy >= limits_.requests && busy < 2 * limits_.requests && push &&
                            sessions_.IsNext(push->envelope);
  frees_others ? void(++under_way_) : Enter();
}

void Dispatcher::Serve(RequestPtr request) {
  const Status status = Attempt([&] { request->Parse(), Admit(*request); });
  status.ok() ? Advance(request) : request->reply(status, {});
}

void Dispatcher::Resume(RequestPtr request) {
  loop_->Post([this, request = std::move(request)] { Advance(request); });
}

void Dispatcher::Advance(const RequestPtr& request) {
  while (request->NextPush()) {
    const Sessions::ClaimResult claim = sessions_.Claim(request);
    if (claim == Sessions::ClaimResult::kParked) return;
    if (claim == Sessions::ClaimResult::kClaimed && !ApplyNextPush(request)) return;
  }
  if (!AwaitPushes(request)) return;
  if (request->kind == FrameHeader::kPush) return Answer(*request, request->outcomes[0]);
  Buffer<char> response;
  const Status status = Attempt([&] { response = Respond(*request); });
  Answer(*request, status, std::move(response));
}

bool Dispatcher::ApplyNextPush(const RequestPtr& request) {
  const ReceivedPush* push = request->NextPush();
  if (push->replica.size <= 1) return committer_.Apply(request), true;

  std::optional<SyncSteps::Whole> step;
  const Status status = Attempt([&] {
    push->replica.more ? sync_steps_.AddPiece({request, push})
                       : void(step = sync_steps_.AddLast(request));
  });
  if (!status.ok()) return committer_.Refuse(request, status), true;
  if (push->replica.more) return committer_.Record(request), true;
  if (!step) return false;
  committer_.Apply(*step);
  for (const RequestPtr& other : step->requests) {
    if (other != request) Resume(other);
  }
  return true;
}

// A pull must not wait for a push that is about to be sent back.
bool Dispatcher::AwaitPushes(const RequestPtr& request) {
  if (request->right != Right::kWrite || request->is_postponed()) return true;
  for (const ReceivedPull& pull : request->pulls) {
    const bool has_table = tables_->Get(pull.envelope.table_id) != nullptr;
    if (has_table && !sessions_.IsReady(pull, request)) return false;
  }
  return true;
}

Buffer<char> Dispatcher::Respond(Request& request) {
  if (term_ && !request.pulls.empty() && !term_->HasLease()) throw NotPrimary();
  if (request.kind == FrameHeader::kBundle) return RespondToBundle(request);
  const ReceivedPull& pull = request.pulls[0];
  const auto table = tables_->FindToPull(pull.envelope);
  Buffer<char> response(pull.ResponseSize(*table));
  pull.Respond(*table, tables_->servers(), response.data());
  return response;
}

Buffer<char> Dispatcher::RespondToBundle(const Request& request) {
  BundleResponse response(tables_->servers(), request.pushes.empty() ? "" : lsn());
  for (const Status& outcome : request.outcomes) response.Add(outcome);
  for (const ReceivedPull& pull : request.pulls) {
    std::shared_ptr<const RowSource> table;
    Status status = Attempt([&] { table = tables_->FindToPull(pull.envelope); });
    if (status.ok() && request.is_postponed() && !sessions_.IsReady(pull, nullptr)) {
      status = request.outcomes.back();
    }
    status.ok() ? response.Add(pull, std::move(table)) : response.Add(status);
  }
  Buffer<char> message = response.Write();
  for (size_t i = 0; i < request.pushes.size() + request.pulls.size(); ++i) {
    stats_->CountBundled(i < request.pushes.size() ? "Push" : "Pull", response.code(i));
  }
  return message;
}

void Dispatcher::Answer(Request& request, Status status, Buffer<char> response) {
  Leave();
  // Its pushes, or those that it has seen, may not have reached the backups.
  if (term_ && term_->has_ended()) status = StatusOf(NotPrimary()), response = {};
  // A held piece keeps its request, which must not keep the connection.
  std::exchange(request.reply, nullptr)(status, std::move(response));
}

void Dispatcher::Tidy() {
  for (const auto& [request, status] : sync_steps_.TakeOverdue()) {
    committer_.Refuse(request, status);
    Resume(request);
  }
  for (const RequestPtr& request : sessions_.TakeAbandoned()) {
    Answer(*request, {int(Code::kCancelled), "the client has gone"});
  }
  sessions_.ForgetIdle();
}

}  // namespace tf_ps
