#include "cc/server/sessions.h"

#include <algorithm>

#include "cc/base/meters.h"
#include "cc/server/wal/journal_entry.h"

namespace tf_ps {
namespace {

constexpr int64_t kIdleNanoseconds = int64_t{24} * 3600 * 1'000'000'000;
constexpr size_t kRememberedRefusals = 16 * kMostInBundle;  // twice what a client has on the way

}  // namespace

Sessions::Session& Sessions::Get(const Envelope& envelope) {
  Session& session = sessions_[envelope.session];
  session.last_used = Nanoseconds();
  session.refusals.erase(session.refusals.begin(), session.refusals.upper_bound(envelope.settled));
  if (envelope.settled > session.done) {
    session.done = envelope.settled;
    Wake(session);
  }
  return session;
}

void Sessions::Park(uint64_t id, Session& session, uint64_t number, const RequestPtr& request) {
  session.parked.emplace(number, request);
  may_have_parked_.insert(id);
}

void Sessions::Wake(Session& session) {
  while (!session.parked.empty() && session.IsPast(session.parked.begin()->first)) {
    resume_(std::move(session.parked.extract(session.parked.begin()).mapped()));
  }
}

Sessions::ClaimResult Sessions::Claim(const RequestPtr& request) {
  const Envelope& push = request->NextPush()->envelope;
  std::lock_guard lock(mutex_);
  Session& session = Get(push);
  if (session.IsPast(push.sequence)) {
    const auto refusal = session.refusals.find(push.sequence);
    request->outcomes.push_back(refusal == session.refusals.end() ? Status() : refusal->second);
    return ClaimResult::kPast;
  }
  if (session.claimed_from == 0 && session.IsPast(push.sequence - 1)) {
    session.claimed_from = push.sequence;
    return ClaimResult::kClaimed;
  }
  // Also a repeat of the push that is under way, which may yet be sent back without effect.
  Park(push.session, session, push.sequence - 1, request);
  return ClaimResult::kParked;
}

void Sessions::Finish(const Envelope& push, const Status& outcome) {
  std::lock_guard lock(mutex_);
  Session& session = sessions_[push.session];
  session.done = std::max(session.done, push.sequence);
  if (outcome.ok()) return;
  session.refusals[push.sequence] = outcome;
  if (session.refusals.size() > kRememberedRefusals) {
    session.refusals.erase(session.refusals.begin());
  }
}

void Sessions::WakeUncommittedReads(uint64_t id) {
  std::lock_guard lock(mutex_);
  Session& session = sessions_[id];
  for (auto at = session.parked.begin(); at != session.parked.end() && at->first <= session.done;) {
    const Request& request = *at->second;
    const auto waiting = at++;
    if (request.NextPush() || !request.pulls[0].reads_uncommitted()) continue;
    resume_(std::move(session.parked.extract(waiting).mapped()));
  }
}

void Sessions::Release(uint64_t id) {
  std::lock_guard lock(mutex_);
  Session& session = sessions_[id];
  session.claimed_from = 0;
  Wake(session);
}

bool Sessions::IsReady(const ReceivedPull& pull, const RequestPtr& parked) {
  const uint64_t push = pull.envelope.sequence;
  if (push == 0) return true;
  std::lock_guard lock(mutex_);
  Session& session = Get(pull.envelope);
  if (pull.reads_uncommitted() ? push <= session.done : session.IsPast(push)) return true;
  if (parked) Park(pull.envelope.session, session, push, parked);
  return false;
}

bool Sessions::IsNext(const Envelope& push) {
  std::lock_guard lock(mutex_);
  return Get(push).IsPast(push.sequence - 1);
}

std::string Sessions::Record(const Envelope& push) {
  std::lock_guard lock(mutex_);
  const Session& session = sessions_[push.session];
  std::vector<std::string> refusals;
  for (const auto& refused : session.refusals) {
    refusals.push_back(protobuf::Encode([&](protobuf::Writer& writer) {
      writer.Varint(fields::refusal::kSequence, refused.first);
      writer.Varint(fields::refusal::kInvalid, refused.second.code == int(Code::kInvalidArgument));
      // It may quote a request's bytes, and protobuf parses no string that is not UTF-8.
      std::string ascii = refused.second.message;
      for (char& byte : ascii) byte = byte & 0x80 ? '?' : byte;
      writer.String(fields::refusal::kMessage, ascii);
    }));
  }
  return protobuf::Encode([&](protobuf::Writer& writer) {
    writer.Fixed64(fields::session::kId, push.session);
    writer.Varint(fields::session::kDone, std::max(session.done, push.sequence));
    for (const std::string& refusal : refusals) writer.String(fields::session::kRefusals, refusal);
  });
}

void Sessions::Restore(std::string_view record) {
  uint64_t id = 0;
  Session session;
  session.last_used = Nanoseconds();
  for (protobuf::Reader reader(record); reader.Next();) {
    if (reader.field() == fields::session::kId) id = reader.Fixed64();
    if (reader.field() == fields::session::kDone) session.done = reader.Varint();
    if (reader.field() != fields::session::kRefusals) continue;
    uint64_t number = 0;
    Status status{int(Code::kFailedPrecondition)};
    for (protobuf::Reader inner(reader.Bytes()); inner.Next();) {
      if (inner.field() == fields::refusal::kSequence) number = inner.Varint();
      if (inner.field() == fields::refusal::kMessage) status.message = inner.Bytes();
      if (inner.field() == fields::refusal::kInvalid && inner.Varint()) {
        status.code = int(Code::kInvalidArgument);
      }
    }
    session.refusals[number] = status;
  }
  std::lock_guard lock(mutex_);
  sessions_[id] = std::move(session);
}

std::vector<RequestPtr> Sessions::TakeAbandoned() {
  std::vector<RequestPtr> abandoned;
  std::lock_guard lock(mutex_);
  for (const uint64_t id : std::exchange(may_have_parked_, {})) {
    const auto found = sessions_.find(id);
    if (found == sessions_.end()) continue;
    for (auto& [number, request] : std::exchange(found->second.parked, {})) {
      *request->abandoned ? abandoned.push_back(request) : Park(id, found->second, number, request);
    }
  }
  return abandoned;
}

void Sessions::ForgetIdle() {
  std::lock_guard lock(mutex_);
  int64_t oldest = Nanoseconds() - kIdleNanoseconds;
  if (sessions_.size() > kMost) {
    std::vector<int64_t> times;
    for (const auto& [id, session] : sessions_) times.push_back(session.last_used);
    std::nth_element(times.begin(), times.end() - kMost, times.end());
    oldest = std::max(oldest, times.end()[-kMost]);
  }
  for (auto at = sessions_.begin(); at != sessions_.end();) {
    const Session& session = at->second;
    const bool is_idle = session.last_used < oldest && !session.claimed_from;
    at = is_idle && session.parked.empty() ? sessions_.erase(at) : std::next(at);
  }
}

size_t Sessions::size() {
  std::lock_guard lock(mutex_);
  return sessions_.size();
}

}  // namespace tf_ps
