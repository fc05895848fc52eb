#include "cc/table/tiering/spilling.h"

#include <unistd.h>

#include <thread>

#include "cc/base/error.h"

namespace tf_ps {
namespace {

// Requests wait while one is made. Smaller ones would have a scan read less at a time.
constexpr size_t kSegmentBytes = 1 << 20;
constexpr size_t kSpillsForShare = 8;
constexpr size_t kLeastDeadBytes = 256 << 10, kMostMerged = 256;
// Each segment takes memory, and a shard can number only so many.
constexpr size_t kSmallBytes = kSegmentBytes / 4, kManySmall = 64;
constexpr double kDeadShare = 0.4;
// In use, a shard's free places are soon filled again.
constexpr double kSpareShare = 0.35;
constexpr std::chrono::milliseconds kGlance{50};

bool IsOverMemory(const Rows& rows) { return rows.hot_bytes() > rows.tier.memory_bytes(); }

// Returns whether the disk took what `write` gave it.
template <class Write>
bool Writing(Tier& tier, Write write) {
  try {
    write();
    tier.set_failure("");
    return true;
  } catch (const Error& error) {
    tier.set_failure(error.what());
    return false;
  }
}

void Demote(Rows& rows, Shard& shard, const std::vector<Row*>& chosen) {
  for (const Row* row : chosen) shard.Settle(row->key);
  for (const bool full : {false, true}) {
    std::vector<Row*> alike;
    auto flush = [&] {
      if (alike.empty()) return;
      rows.ColdOf(shard).Add(alike, shard.stamp_bytes());
      for (const Row* row : std::exchange(alike, {})) shard.Forget(row->key);
    };
    for (Row* row : chosen) {
      if (row->stage == Stage::kFree || (row->stage == Stage::kFull) != full) continue;
      alike.push_back(row);
      if (alike.size() == kMostRowsInSegment) flush();
    }
    flush();
  }
  shard.Trim(kSpareShare);
}

// Returns their bytes.
size_t SpillFullestShard(Rows& rows) {
  std::array<std::pair<size_t, size_t>, kShards> by_bytes;
  for (size_t i = 0; i < kShards; ++i) by_bytes[i] = {rows.shards[i].last_hot_bytes(), i};
  std::sort(by_bytes.rbegin(), by_bytes.rend());
  const size_t share = rows.tier.memory_bytes() / kShards;
  for (const auto& [bytes, number] : by_bytes) {
    Shard& shard = rows.shards[number];
    std::lock_guard lock(shard);
    const size_t before = shard.hot_bytes();
    if (before <= share || !shard.has_index()) continue;  // a snapshot is still filling it
    const size_t wanted =
        std::min(std::max(before - share, share / kSpillsForShare), kSegmentBytes);
    Writing(rows.tier, [&] { Demote(rows, shard, shard.LeastUsed(wanted)); });
    return before - shard.hot_bytes();
  }
  return 0;
}

// Of those that are `wanted`, the first and as many more of its size as make one new segment.
template <class IsBetter, class IsWanted>
bool MergeSegments(Rows& rows, Shard& shard, IsBetter is_better, IsWanted is_wanted) {
  std::vector<SegmentPtr> chosen;
  {
    std::lock_guard lock(shard);
    if (!shard.cold() || shard.awaits_snapshot()) return false;
    std::vector<SegmentPtr> all = shard.cold()->segments();
    std::sort(all.begin(), all.end(), [&](auto& a, auto& b) { return is_better(*a, *b); });
    size_t live_rows = 0, bytes = 0;
    for (const SegmentPtr& segment : all) {
      if (segment->is_damaged || !is_wanted(*segment)) continue;
      if (!chosen.empty() && segment->is_full != chosen[0]->is_full) continue;
      live_rows += segment->live_rows, bytes += segment->bytes();
      const bool is_enough = live_rows * segment->stride > kSegmentBytes ||
                             live_rows > kMostRowsInSegment || bytes > 8 * kSegmentBytes;
      if (!chosen.empty() && (is_enough || chosen.size() == kMostMerged)) break;
      chosen.push_back(segment);
    }
  }
  if (chosen.empty()) return false;
  std::vector<ColdBatch> read;
  for (const SegmentPtr& segment : chosen) read.push_back(shard.cold()->ReadWhole(segment));
  std::lock_guard alone(rows.tier.moves);
  std::lock_guard lock(shard);
  shard.cold()->Merge(read, shard.stamp_bytes());
  return true;
}

double LiveShare(const Segment& segment) { return double(segment.live_rows) / segment.rows; }
bool IsDeader(const Segment& a, const Segment& b) { return LiveShare(a) < LiveShare(b); }

void Tidy(Rows& rows, bool erase) {
  for (const auto& file : rows.tier.files()) file->Tidy(erase);
}

// A fork waits for the keeper's round to end, or the child would inherit locks that nobody frees.
// The first lock keeps the keeper from starting another round meanwhile.
std::mutex before_round, during_round;
void PauseKeeper() { before_round.lock(), during_round.lock(); }
void ResumeKeeper() { during_round.unlock(), before_round.unlock(); }

class Keeper {
 public:
  void Add(std::weak_ptr<Rows> rows) {
    std::lock_guard lock(mutex_);
    all_.push_back(std::move(rows));
  }

  [[noreturn]] void Run() {
    pthread_setname_np(pthread_self(), "tf_ps_tier");
    for (;;) {
      bool has_worked = false;
      for (const std::weak_ptr<Rows>& each : Living()) {
        before_round.lock();
        std::lock_guard in_round(during_round);
        before_round.unlock();
        const std::shared_ptr<Rows> rows = each.lock();
        if (!rows) continue;
        try {
          has_worked |= Spill(*rows, kSegmentBytes) | Reclaim(*rows, kDeadShare);
          rows->FinishUpkeep();
          Tidy(*rows, false);
        } catch (const std::exception&) {
          // Memory has run out, which the next request reports.
        }
      }
      if (!has_worked) std::this_thread::sleep_for(kGlance);
    }
  }

  const pid_t process = getpid();

 private:
  std::vector<std::weak_ptr<Rows>> Living() {
    std::lock_guard lock(mutex_);
    all_.erase(std::remove_if(all_.begin(), all_.end(), [](auto& each) { return each.expired(); }),
               all_.end());
    return all_;
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<Rows>> all_;
};

}  // namespace

bool Spill(Rows& rows, size_t most_bytes) {
  size_t spilled = 0;
  while (spilled < most_bytes && IsOverMemory(rows)) {
    std::lock_guard alone(rows.tier.moves);
    const size_t bytes = IsOverMemory(rows) ? SpillFullestShard(rows) : 0;
    if (bytes == 0) break;
    spilled += bytes;
  }
  return spilled > 0;
}

void SpillKeys(Rows& rows, const std::vector<Probe>& keys) {
  if (!IsOverMemory(rows)) return;
  for (auto at = keys.begin(); at != keys.end();) {
    const uint32_t number = at->shard;
    Shard& shard = rows.shards[number];
    std::lock_guard alone(rows.tier.moves);
    std::lock_guard lock(shard);
    std::vector<Row*> chosen;
    for (; at != keys.end() && at->shard == number; ++at) {
      if (Row* row = shard.Find(Mix(at->key), at->key)) chosen.push_back(row);
    }
    std::sort(chosen.begin(), chosen.end());
    chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
    if (!chosen.empty() && !Writing(rows.tier, [&] { Demote(rows, shard, chosen); })) return;
  }
}

bool Reclaim(Rows& rows, double dead_share) {
  std::array<std::pair<size_t, size_t>, kShards> by_dead_bytes;
  size_t dead = 0;
  Shard* crowded = nullptr;
  for (size_t i = 0; i < kShards; ++i) {
    const ColdRows* cold = rows.shards[i].cold();
    dead += (by_dead_bytes[i] = {cold ? cold->dead_bytes() : 0, i}).first;
    const size_t most_large = (rows.shards[i].last_bytes() + by_dead_bytes[i].first) / kSmallBytes;
    if (cold && cold->segment_count() > most_large + kManySmall) crowded = &rows.shards[i];
  }
  if (!crowded && dead <= dead_share * rows.bytes() + kLeastDeadBytes) return false;
  std::lock_guard one_at_a_time(rows.tier.reclaiming);
  try {
    if (crowded) {
      auto is_smaller = [](const Segment& a, const Segment& b) {
        return a.live_rows < b.live_rows;
      };
      auto is_small = [](const Segment& segment) { return segment.bytes() < kSmallBytes; };
      const size_t before = crowded->cold()->segment_count();
      MergeSegments(rows, *crowded, is_smaller, is_small);
      if (crowded->cold()->segment_count() < before) return true;
    }
    std::sort(by_dead_bytes.rbegin(), by_dead_bytes.rend());
    // At that share of dead bytes, some segment is no more alive than this.
    auto is_worth_it = [](const Segment& segment) { return LiveShare(segment) < 0.75; };
    return std::any_of(by_dead_bytes.begin(), by_dead_bytes.end(), [&](const auto& each) {
      return each.first && MergeSegments(rows, rows.shards[each.second], IsDeader, is_worth_it);
    });
  } catch (const Error&) {  // the disk is full, which a spill reports when it matters
    return false;
  }
}

void EraseDeadRows(Rows& rows) {
  rows.FinishUpkeep();
  std::lock_guard one_at_a_time(rows.tier.reclaiming);
  SegmentPtr stuck;
  for (Shard& shard : rows.shards) {
    std::vector<uint64_t> serials;
    if (std::lock_guard lock(shard); shard.cold()) {
      for (const SegmentPtr& segment : shard.cold()->segments()) {
        if (segment->live_rows < segment->rows) serials.push_back(segment->serial);
        segment->is_damaged = false;  // the disk may have failed only once
      }
    }
    std::sort(serials.begin(), serials.end());
    auto had_dead = [&](const Segment& segment) {
      return std::binary_search(serials.begin(), serials.end(), segment.serial);
    };
    while (MergeSegments(rows, shard, IsDeader, had_dead)) Tidy(rows, false);
    if (std::lock_guard lock(shard); shard.cold()) {
      for (const SegmentPtr& segment : shard.cold()->segments()) {
        if (had_dead(*segment)) stuck = segment;
      }
    }
  }
  Tidy(rows, true);
  if (stuck) {
    Fail(Code::kFailedPrecondition, "removed rows stay in the segment at byte ", stuck->offset,
         " of ", stuck->file->path(), ", because it is damaged. Load a checkpoint, remove them ",
         "again, and purge.");
  }
}

void KeepInBackground(std::weak_ptr<Rows> rows) {
  static auto* mutex = new std::mutex;
  static Keeper* keeper = nullptr;  // never freed, since its thread never ends
  std::lock_guard lock(*mutex);
  if (!keeper) pthread_atfork(PauseKeeper, ResumeKeeper, ResumeKeeper);
  if (!keeper || keeper->process != getpid()) {
    std::thread(&Keeper::Run, keeper = new Keeper).detach();
  }
  keeper->Add(std::move(rows));
}

}  // namespace tf_ps
