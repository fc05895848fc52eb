#include "cc/table/retention.h"

#include <algorithm>

namespace tf_ps {
namespace {

// The lowest tenth of a shard with this many rows is all but that of its table.
constexpr size_t kRowsOfFairSample = 4096;

// Rows go in this order: by score, then the longest unseen, then at random.
uint64_t Worth(const Settings& settings, const Row& row, uint64_t round) {
  const uint32_t bits = BitCast<uint32_t>(settings.score.Of(row.show, row.click));
  const uint64_t score = bits >> 31 ? ~bits : bits | 1u << 31;
  const uint64_t recency = 255 - std::min<uint64_t>(row.unseen_days, 255);
  return score << 32 | recency << 24 |
         Draw(Purpose::kEviction, settings.seed, row.key, round) >> 40;
}

// The worth up to which rows must go to free `share` of the bytes. Exact for a small table, and
// from a sample for a large one. The sample goes by key, so that where rows lie makes no
// difference.
uint64_t Cutoff(const Table::View& table, ShardRange shards, double share, uint64_t round) {
  constexpr size_t kSampledPerShard = 2048;
  std::vector<std::pair<uint64_t, size_t>> sample;
  double sampled_bytes = 0;
  table.rows->ForEachShard(shards, [&](const Shard& shard) {
    const size_t every = shard.size() / kSampledPerShard + 1;
    const uint64_t highest = ~uint64_t{0} / every, draw = Mix(~round);
    shard.ForEach([&](const Row& row) {
      if (Mix(row.key ^ draw) > highest) return;
      const size_t bytes = shard.BytesOf(row);
      sample.emplace_back(Worth(table.rules->settings, row, round), bytes * every);
      sampled_bytes += bytes * every;
    });
  });
  std::sort(sample.begin(), sample.end());
  double to_free = share * sampled_bytes;
  for (const auto& [worth, bytes] : sample) {
    if ((to_free -= bytes) <= 0) return worth;
  }
  return ~uint64_t{0};
}

Eviction Decide(const Table::View& table, uint64_t budget) {
  Rows& rows = *table.rows;
  ShardRange shards;
  double share = 1 - 0.9 * budget / rows.bytes();
  const bool is_large = budget / table.rules->layout.full_bytes >= kShards * kRowsOfFairSample;
  if (is_large && rows.bytes() < 1.05 * budget) {
    const auto fullest =
        std::max_element(rows.shards.begin(), rows.shards.end(),
                         [](auto& a, auto& b) { return a.last_bytes() < b.last_bytes(); });
    shards.first = fullest - rows.shards.begin();
    shards.end = shards.first + 1;
    // Shards then range evenly from 5% under their share of the budget to 5% over it.
    share = 1 - 0.95 * budget / kShards / fullest->last_bytes();
  }
  uint64_t round = 0;
  rows.ForEachShard(shards, [&](const Shard& shard) { round += shard.evicted_for_memory; });
  return {round, Cutoff(table, shards, share, round), shards};
}

}  // namespace

Stats Measure(const Table& table, bool with_totals) {
  const auto rows = table.view(true).rows;
  Stats stats;
  rows->ForEachShard([&](const Shard& shard) {
    stats.rows += shard.size();
    stats.full_rows += shard.full_rows();
    stats.row_bytes += shard.bytes();
    stats.evicted_for_memory += shard.evicted_for_memory;
    if (!with_totals) return;
    shard.ForEach([&](const Row& row) {
      stats.show += row.show;
      stats.click += row.click;
      ++stats.rows_by_slot[int32_t{row.slot}];
    });
  });
  stats.allocated_bytes = rows->pool.held();
  stats.generation = rows->generation;
  stats.step = rows->step;
  stats.halvings = rows->halvings();
  return stats;
}

void Age(Table& table, ShardRange shards) {
  table.view().rows->ForEachShard(shards, [](Shard& shard) {
    shard.ForEach([](Row& row) { row.unseen_days += row.unseen_days != 0xFFFF; });
  });
}

uint64_t DecayAndEvict(Table& table, ShardRange shards) {
  const Table::View now = table.view();
  const Settings& settings = now.rules->settings;
  const Retention& retention = settings.retention;
  uint64_t evicted = 0;
  now.rows->ForEachShard(shards, [&](Shard& shard) {
    evicted += shard.Sweep([&](Row& row) {
      if (retention.decay != 1) {
        row.show *= retention.decay;
        row.click *= retention.decay;
        row.marks = (row.marks | kChanged) & ~kUntouched;
      }
      return settings.score.Of(row.show, row.click) >= retention.min_score &&
             row.unseen_days <= retention.max_unseen_days;
    });
  });
  return evicted;
}

void EnforceBudget(const Table::View& table) {
  Rows& rows = *table.rows;
  const uint64_t budget = table.rules->settings.retention.max_bytes;
  if (budget == Retention().max_bytes || rows.replaying || rows.bytes() <= budget) return;
  std::lock_guard lock(rows.eviction);
  rows.last_evictions.clear();
  while (rows.bytes() > budget)
    Evict(table, rows.last_evictions.emplace_back(Decide(table, budget)));
}

std::vector<Eviction> TakeEvictions(const Table::View& table) {
  std::lock_guard lock(table.rows->eviction);
  return std::exchange(table.rows->last_evictions, {});
}

void Evict(const Table::View& table, Eviction eviction) {
  table.rows->ForEachShard(eviction.shards, [&](Shard& shard) {
    shard.evicted_for_memory += shard.Sweep([&](const Row& row) {
      return Worth(table.rules->settings, row, eviction.round) > eviction.cutoff;
    });
  });
}

}  // namespace tf_ps
