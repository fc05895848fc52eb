#include "cc/table/rows.h"

#include <array>
#include <memory>

#include "cc/base/parallel.h"

namespace tf_ps {
namespace {

// Below this, waking a helper costs more than it saves.
constexpr size_t kKeysWorthSharing = 4096;

}  // namespace

Rows::Rows(const RowLayout& layout, uint64_t generation, uint64_t salt)
    : generation(generation),
      salt(salt),
      pool(layout.full_bytes),
      stamp_bytes_(layout.stamp_bytes) {
  for (size_t i = 0; i < kShards; ++i) shards.emplace_back(pool, layout, i, salt);
}

void Rows::ForShardsOf(const void* keys, size_t count, size_t stride, const Visit& visit) {
  auto key_at = [&](size_t i) {
    uint64_t key;
    std::memcpy(&key, static_cast<const char*>(keys) + i * stride, sizeof key);
    return key;
  };
  // A counting sort by shard: each lock is then taken once.
  const std::unique_ptr<uint8_t[]> homes(new uint8_t[count]);
  std::array<size_t, kShards + 1> starts{};
  for (size_t i = 0; i < count; ++i) ++starts[(homes[i] = ShardOf(Mix(key_at(i)))) + 1];
  for (size_t shard = 0; shard < kShards; ++shard) starts[shard + 1] += starts[shard];
  const std::unique_ptr<Probe[]> probes(new Probe[count]);
  auto next = starts;
  for (size_t i = 0; i < count; ++i) probes[next[homes[i]]++] = {key_at(i), i};

  // Requests start at different shards, or they would queue behind each other all the way.
  const size_t first = count ? homes[count - 1] : 0;
  ParallelFor(kShards, count >= kKeysWorthSharing, [&](size_t turn) {
    const size_t shard = (first + turn) % kShards;
    if (starts[shard] == starts[shard + 1]) return;
    Visiting(shards[shard], [&](Shard& locked) {
      visit(locked, &probes[starts[shard]], starts[shard + 1] - starts[shard]);
    });
  });
}

size_t Rows::bytes() {
  size_t total = 0;
  ForEachShard([&](const Shard& shard) { total += shard.bytes(); });
  return total;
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
      std::lock_guard lock(shard.mutex);
      shard.AddStamps(stamp_bytes_);
    }
  }
  wide_halvings_ = now.wide;
  vector_halvings_ = now.vector;
}

}  // namespace tf_ps
