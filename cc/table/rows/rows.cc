#include "cc/table/rows/rows.h"

#include <thread>

#include "cc/base/buffer.h"
#include "cc/base/meters.h"
#include "cc/base/parallel.h"

namespace tf_ps {
namespace {

// Below this, waking a helper costs more than it saves.
constexpr size_t kKeysWorthSharing = 4096;
// Prefetches overlap only within a run, so a small request locks many shards at a time. With
// more than a quarter of them, requests would keep getting in each other's way.
constexpr size_t kKeysInRun = 512, kMostShardsInRun = 16;
// Another small request lets go of its shards sooner than this thread could sleep and wake. If it
// has not after the first passes, it is probably waiting for a core.
constexpr size_t kPasses = 8, kPassesThatSpin = 4;

// So many keys of a request pay for a piece of their shard's upkeep. An index is then rebuilt long
// before new keys have used up its last places.
constexpr size_t kKeysForPiece = 128;

void SpinBriefly() {
  for (const int64_t end = Nanoseconds() + 500; Nanoseconds() < end;) continue;
}

template <size_t... kNumbers>
std::array<Shard, kShards> MakeShards(PagePool& pool, const RowLayout& layout, uint64_t salt,
                                      std::index_sequence<kNumbers...>) {
  return {Shard(pool, layout, kNumbers, salt)...};
}

// Calls `visit(i)` for each bit that is set.
template <class Visit>
void ForEachBit(uint64_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

// The keys of one shard, before they are visited.
void SettleAndAdvance(Shard& shard, Run keys) {
  if (!shard.had_upkeep()) return;
  shard.AdvanceUpkeep(keys.count * Shard::rows_in_piece / kKeysForPiece + 1);
  for (const Probe& probe : keys) shard.Settle(probe.key);
}

}  // namespace

// A request's keys, sorted by shard.
class Rows::Sorted {
 public:
  Sorted(Shard* shards, const void* keys, size_t count, size_t stride)
      : shards_(shards), probes_(count) {
    Require(count <= UINT32_MAX, "a request has too many keys; split it");
    auto key_at = [&](size_t i) {
      uint64_t key;
      std::memcpy(&key, static_cast<const char*>(keys) + i * stride, sizeof key);
      return key;
    };
    Buffer<uint8_t> homes(count);
    for (size_t i = 0; i < count; ++i) ++starts_[(homes[i] = ShardOf(Mix(key_at(i)))) + 1];
    for (size_t shard = 0; shard < kShards; ++shard) starts_[shard + 1] += starts_[shard];
    auto next = starts_;
    for (uint32_t i = 0; i < count; ++i) probes_[next[homes[i]]++] = {key_at(i), i, homes[i]};
  }

  Run In(ShardRange range) const {
    const size_t start = starts_[range.first];
    return {shards_, probes_.data() + start, starts_[range.end] - start};
  }

 private:
  Shard* const shards_;
  Buffer<Probe> probes_;
  std::array<uint32_t, kShards + 1> starts_{};
};

Rows::Rows(const RowLayout& layout, uint64_t generation, uint64_t salt)
    : generation(generation),
      salt(salt),
      layout(layout),
      pool(layout.full_bytes),
      shards(MakeShards(pool, layout, salt, std::make_index_sequence<kShards>())) {}

// Shards that are locked are left for the end. Waiting for each in its turn, a request could follow
// a shrink through the whole table.
void Rows::ForRunsOf(const void* keys, size_t count, size_t stride, const Visit& visit) {
  if (count == 0) return;
  const Sorted sorted(shards.data(), keys, count, stride);
  const size_t length = std::clamp<size_t>(kKeysInRun * kShards / count, 1, kMostShardsInRun);
  std::atomic<uint64_t> locked = ~uint64_t{0};
  for (size_t pass = 0; pass < kPasses && locked; ++pass) {
    if (pass > 0) pass < kPassesThatSpin ? SpinBriefly() : std::this_thread::yield();
    const uint64_t left = locked.exchange(0);
    const bool shares = pass == 0 && count >= kKeysWorthSharing;
    ParallelFor((kShards + length - 1) / length, shares, [&](size_t i) {
      const ShardRange range{i * length, std::min((i + 1) * length, kShards)};
      locked |= VisitFreeShards(sorted, range, left, visit);
    });
  }
  const FlushSubnormals as_in_a_parallel_loop;
  ForEachBit(locked, [&](size_t i) {
    Visiting(shards[i], [&](Shard& shard) {
      SettleAndAdvance(shard, sorted.In({i, i + 1}));
      visit(sorted.In({i, i + 1}));
    });
  });
}

uint64_t Rows::VisitFreeShards(const Sorted& keys, ShardRange range, uint64_t among,
                               const Visit& visit) {
  struct Held {
    ~Held() {
      ForEachBit(set, [&](size_t i) { shards[i].unlock(); });
    }
    Shard* shards;
    uint64_t set = 0;
  } held{shards.data()};

  uint64_t with_keys = 0;
  for (size_t i = range.first; i < range.end; ++i) {
    with_keys |= uint64_t{keys.In({i, i + 1}).count > 0} << i;
  }
  const uint64_t wanted = with_keys & among;
  uint64_t locked = 0, skipped = with_keys & ~among;
  if (!wanted) return 0;
  ForEachBit(wanted, [&](size_t i) { shards[i].Prefetch(); });
  ForEachBit(wanted, [&](size_t i) {
    const uint64_t bit = uint64_t{1} << i;
    if (!shards[i].try_lock()) return void(locked |= bit);
    held.set |= bit;
    shards[i].PrefetchPageLists();
    if (HoldsReplayedChange(shards[i])) return void(skipped |= bit);
    SettleAndAdvance(shards[i], keys.In({i, i + 1}));
  });
  auto visit_up_to = [&](size_t end) {
    if (const Run run = keys.In({range.first, end}); run.count) visit(run);
    range.first = end + 1;
  };
  ForEachBit(locked | skipped, visit_up_to);
  if (range.first < range.end) visit_up_to(range.end);
  return locked;
}

void Rows::FinishUpkeep(ShardRange range) {
  range.Check();
  uint64_t due = 0;
  for (size_t i = range.first; i < range.end; ++i) due |= uint64_t{shards[i].had_upkeep()} << i;
  ForEachBit(due, [&](size_t i) {
    auto advance = [&] {
      std::lock_guard lock(shards[i]);
      return shards[i].AdvanceUpkeep(Shard::rows_in_piece);
    };
    while (advance()) shards[i].LetOthersIn();
  });
}

size_t Rows::bytes() const {
  size_t total = 0;
  for (const Shard& shard : shards) total += shard.last_bytes();
  return total;
}

size_t Rows::hot_bytes() const {
  size_t total = 0;
  for (const Shard& shard : shards) total += shard.last_hot_bytes();
  return total;
}

ColdRows& Rows::ColdOf(Shard& shard) {
  if (!shard.cold()) shard.SetCold(std::make_unique<ColdRows>(pool, layout, tier, salt));
  return *shard.cold();
}

void Rows::AdvanceClock(Halvings by) {
  std::lock_guard lock(clock_mutex_);
  SetClock(halvings() + by);
}

void Rows::AdvanceClockTo(Halvings at_least) {
  std::lock_guard lock(clock_mutex_);
  const Halvings now = halvings();
  SetClock({std::max(now.wide, at_least.wide), std::max(now.vector, at_least.vector)});
}

void Rows::SetClock(Halvings now) {
  if (now && !halvings()) {
    // Also those that a replay skips: an empty shard's snapshot does not say that it had stamps.
    for (Shard& shard : shards) {
      std::lock_guard lock(shard);
      shard.AddStamps(layout.stamp_bytes);
    }
  }
  wide_halvings_ = now.wide;
  vector_halvings_ = now.vector;
}

}  // namespace tf_ps
