#include "cc/server/wal/committer.h"

#include <algorithm>

#include "cc/base/parallel.h"
#include "cc/server/wal/journal_entry.h"

namespace tf_ps {
namespace {

constexpr size_t kBytesWorthSharing = 256 << 10;
constexpr size_t kOutcomeBytes = 16 << 10;  // room for what entries gain while they are applied

// The requests' pushes `ahead`, if they follow on from those before, and are either one worker's
// own or all the parts of one step.
std::vector<PushPtr> Following(const std::vector<RequestPtr>& requests, size_t ahead) {
  std::vector<PushPtr> pieces;
  for (const RequestPtr& request : requests) {
    const ReceivedPush* push = request->NextPush(ahead);
    if (!push || push->envelope.sequence != push[-1].envelope.sequence + 1) return {};
    const ReceivedPush& first = pieces.empty() ? *push : *pieces[0];
    const ReplicaPart& part = push->replica;
    const bool fits = requests.size() == 1
                          ? part.size <= 1
                          : push->envelope.table_id == first.envelope.table_id &&
                                part.group == push[-1].replica.group &&
                                part.step == first.replica.step && part.rank == pieces.size() &&
                                part.size == requests.size() && part.piece == 0 && !part.more;
    if (!fits) return {};
    pieces.emplace_back(request, push);
  }
  return pieces;
}

}  // namespace

void Committer::Apply(const RequestPtr& request) {
  Run({request}, {Change::Kind::kPush, {PushPtr(request, request->NextPush())}});
}

void Committer::Record(const RequestPtr& request) {
  Run({request}, {Change::Kind::kPiece, {PushPtr(request, request->NextPush())}});
}

void Committer::Apply(const SyncSteps::Whole& step) {
  Run(step.requests, {Change::Kind::kSum, step.pieces});
}

void Committer::Refuse(const RequestPtr& request, const Status& status) {
  const Envelope& push = request->NextPush()->envelope;
  if (IsPostponement(status)) {
    request->Postpone(status);
  } else {
    sessions_.Finish(push, status);
    request->outcomes.push_back(status);
  }
  sessions_.Release(push.session);
}

void Committer::Run(const Requests& requests, Change first) {
  const auto kind = requests.size() == 1 ? Change::Kind::kPush : Change::Kind::kSum;
  std::vector<Change> changes{std::move(first)};
  do {
    // Changes that are made side by side must be of different tables.
    for (std::vector<PushPtr> pieces; !(pieces = Following(requests, changes.size())).empty();) {
      auto has_its_table = [&](const Change& change) {
        return change.pieces[0]->envelope.table_id == pieces[0]->envelope.table_id;
      };
      if (std::any_of(changes.begin(), changes.end(), has_its_table)) break;
      changes.push_back({kind, std::move(pieces)});
    }
  } while (!changes.empty() && Commit(requests, std::exchange(changes, {})));
  if (journal_) journal_->Commit();  // if the term ends first, the Dispatcher sends all back
  for (const RequestPtr& request : requests) sessions_.Release(request->pushes[0].envelope.session);
}

void Committer::Sum(Change& change) const {
  const Envelope& envelope = change.pieces[0]->envelope;
  const std::shared_ptr<Table> table = tables_.Find(envelope);
  std::vector<const ReceivedPush*> parts;
  for (const PushPtr& piece : change.pieces) parts.push_back(piece.get());
  const OwnedUpdate sum = ReceivedPush::Sum(parts, *table);
  auto write = [&, width = table->settings().width()](char* out) {
    return WritePushRequest(envelope, sum.view(), width, {0, sum.keys.size(), {}}, out);
  };
  Buffer<char> message(write(nullptr));
  write(message.data());
  change.push = PushOf(std::move(message));
}

void Committer::ApplyToTable(Change& change) const {
  if (!change.status.ok() || change.kind == Change::Kind::kPiece) return;
  try {
    change.push->Apply(*tables_.Find(change.push->envelope), tables_.servers());
  } catch (const std::exception& error) {
    const auto* known = dynamic_cast<const Error*>(&error);
    const bool is_half_made = !known || known->code() == Code::kResourceExhausted;
    if (journal_ && is_half_made) journal_->Halt(error.what());
    change.status = is_half_made ? Status{int(Code::kInternal), error.what()} : StatusOf(error);
  }
}

Journal::Entry Committer::EntryOf(const Requests& requests, const Change& change) const {
  std::vector<std::string> sessions;
  for (const RequestPtr& request : requests) {
    sessions.push_back(sessions_.Record(request->NextPush()->envelope));
  }
  auto write = [&](protobuf::Writer& writer) {
    const bool is_piece = change.kind == Change::Kind::kPiece;
    writer.String(fields::entry::kMethod, is_piece ? "Piece" : "Push");
    if (!is_piece) writer.Fixed64(fields::entry::kTableId, change.push->envelope.table_id);
    for (const std::string& session : sessions) writer.String(fields::entry::kSessions, session);
    if (change.kind == Change::Kind::kSum) {
      writer.Fixed64(fields::entry::kGroup, change.pieces[0]->replica.group);
    }
  };
  return {protobuf::Encode(write), {change.push->message}};
}

bool Committer::Commit(const Requests& requests, std::vector<Change> changes) {
  std::vector<size_t> sizes;
  for (Change& change : changes) {
    change.push = change.pieces[0];
    sizes.push_back(change.pieces.size() * change.push->message.size());
  }
  if (changes[0].kind == Change::Kind::kSum) {
    ParallelForTasks(sizes, kBytesWorthSharing,
                     [&](size_t i) { changes[i].status = Attempt([&] { Sum(changes[i]); }); });
  }

  std::unique_lock<FairMutex> in_order;
  if (journal_) {
    size_t bytes = kOutcomeBytes;
    const size_t entry_bytes = EntryOf(requests, changes[0]).fields.size() + 128;
    for (const Change& change : changes) bytes += entry_bytes + change.push->message.size();
    in_order = std::unique_lock(journal_->write_lock);
    if (const Status room = Attempt([&] { journal_->Reserve(bytes); }); !room.ok()) {
      changes.resize(1);
      changes[0].status = room;
    }
  }
  // Nothing may be applied after a push that is sent back, as one for a loading table can be.
  const auto loading = std::find_if(changes.begin(), changes.end() - 1, [&](const Change& change) {
    const std::shared_ptr<Table> table = tables_.Get(change.push->envelope.table_id);
    return table && table->state() == Table::State::kLoading;
  });
  changes.erase(loading + 1, changes.end());
  sizes.resize(changes.size());
  ParallelForTasks(sizes, kBytesWorthSharing, [&](size_t i) { ApplyToTable(changes[i]); });

  std::vector<Journal::Entry> entries;
  for (Change& change : changes) {
    if (IsPostponement(change.status) && &change != &changes.back()) {  // its load began just now
      change.status = {int(Code::kFailedPrecondition), change.status.message};
    }
    if (journal_ && change.status.ok()) entries.push_back(EntryOf(requests, change));
    for (const RequestPtr& request : requests) {
      if (IsPostponement(change.status)) {
        request->Postpone(change.status);
      } else {
        sessions_.Finish(request->NextPush()->envelope, change.status);
        request->outcomes.push_back(change.status);
      }
    }
  }
  if (!entries.empty()) {
    for (const RequestPtr& request : requests) {
      sessions_.WakeUncommittedReads(request->pushes[0].envelope.session);
    }
    journal_->Append(std::move(entries));
  }
  return !IsPostponement(changes.back().status);
}

}  // namespace tf_ps
