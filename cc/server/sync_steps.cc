#include "cc/server/sync_steps.h"

#include <algorithm>

#include "cc/base/meters.h"

namespace tf_ps {
namespace {

constexpr size_t kMostOpenSteps = 1024, kMostWorkers = 4096;

}  // namespace

// Finds or opens the step that the piece is the next of.
SyncSteps::Steps::iterator SyncSteps::Place(const ReceivedPush& piece) {
  const ReplicaPart& part = piece.replica;
  const std::string& name = piece.envelope.table_name;
  Require(part.group && part.rank < part.size && part.size <= kMostWorkers,
          "The parts of replicas need a group, and a rank below a size of at most ", kMostWorkers,
          ".");
  const std::pair key{piece.envelope.table_id, part.group};
  if (steps_.size() >= kMostOpenSteps && !steps_.count(key)) {
    const auto idle = std::find_if(steps_.begin(), steps_.end(),
                                   [](const auto& each) { return each.second.waiting.empty(); });
    if (idle != steps_.end()) steps_.erase(idle);
  }
  const auto found = steps_.try_emplace(key, Step{part.step, part.size}).first;
  Step& step = found->second;
  if (step.number != part.step || step.size != part.size) {
    if (!step.waiting.empty()) {
      Fail(Code::kFailedPrecondition, "The workers disagree about table '", name,
           "': this is step ", part.step, " of ", part.size, " workers, and others are at step ",
           step.number, " of ", step.size, ".");
    }
    step = {part.step, part.size};  // nobody waits for what is left, so that step was given up
  }
  const bool has_come = step.waiting.count(part.rank);
  if (part.piece == 0 && !has_come) step.pieces.erase(part.rank);
  const auto earlier = step.pieces.find(part.rank);
  if (has_come || part.piece != (earlier == step.pieces.end() ? 0 : earlier->second.size())) {
    Fail(Code::kFailedPrecondition, "Worker ", part.rank, "'s part of step ", part.step, " of '",
         name, "' came twice, or without its beginning. Nothing of the step was applied.");
  }
  return found;
}

void SyncSteps::AddPiece(PushPtr piece) {
  std::lock_guard lock(mutex_);
  Place(*piece)->second.pieces[piece->replica.rank].push_back(piece);
}

std::optional<SyncSteps::Whole> SyncSteps::AddLast(const RequestPtr& request) {
  const ReceivedPush& last = *request->NextPush();
  std::lock_guard lock(mutex_);
  const auto found = Place(last);
  Step& step = found->second;
  step.waiting[last.replica.rank] = {request, Nanoseconds() + hold_};
  if (step.waiting.size() < step.size) return std::nullopt;
  Whole whole;
  for (const auto& [rank, waiting] : step.waiting) {
    whole.pieces.insert(whole.pieces.end(), step.pieces[rank].begin(), step.pieces[rank].end());
    whole.pieces.emplace_back(waiting.request, waiting.request->NextPush());
    whole.requests.push_back(waiting.request);
  }
  steps_.erase(found);
  return whole;
}

std::vector<SyncSteps::Overdue> SyncSteps::TakeOverdue() {
  std::vector<Overdue> overdue;
  const int64_t now = Nanoseconds();
  std::lock_guard lock(mutex_);
  for (auto at = steps_.begin(); at != steps_.end();) {
    Step& step = at->second;
    std::vector<uint32_t> late;
    for (const auto& [rank, waiting] : step.waiting) {
      if (waiting.deadline <= now) late.push_back(rank);
    }
    std::string missing;
    for (uint32_t rank = 0; !late.empty() && rank < step.size && missing.size() < 1000; ++rank) {
      if (!step.waiting.count(rank))
        missing += (missing.empty() ? "" : ", ") + std::to_string(rank);
    }
    for (const uint32_t rank : late) {
      const RequestPtr request = step.waiting.extract(rank).mapped().request;
      const std::string message = "Step " + std::to_string(step.number) + " of table '" +
                                  request->NextPush()->envelope.table_name +
                                  "' lacks the part of worker " + missing;
      overdue.push_back({request, {int(Code::kUnavailable), message, Reason::kMissingPart}});
    }
    at = step.waiting.empty() && step.pieces.empty() ? steps_.erase(at) : std::next(at);
  }
  return overdue;
}

}  // namespace tf_ps
