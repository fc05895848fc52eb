#include "cc/table/retention.h"

#include <algorithm>

#include "cc/base/status.h"

namespace tf_ps {
namespace {

// The lowest tenth of a shard with this many rows is all but that of its table.
constexpr size_t kRowsOfFairSample = 4096;

float ScoreOf(const Settings& settings, const Row& row) {
  const Counts counts = CountsOf(row, settings.counts);
  return settings.score.Of(counts.show, counts.click);
}

bool IsRetained(const Settings& settings, const Row& row) {
  return ScoreOf(settings, row) >= settings.retention.min_score &&
         row.unseen_days <= settings.retention.max_unseen_days;
}

bool RetainsAll(const Retention& retention) {
  return retention.min_score == Retention().min_score &&
         retention.max_unseen_days == Retention().max_unseen_days;
}

size_t SweepCold(Shard& shard, const ColdRows::Keep& keep, ColdRows::Verdicts verdicts = {}) {
  auto note = [&](uint64_t key, uint8_t marks) { shard.NoteDeletion(key, marks); };
  return shard.cold() ? shard.cold()->Sweep(keep, std::move(verdicts), note) : 0;
}

// Reads the cold rows that have no verdict yet, with the shard unlocked meanwhile.
void Prepare(const Table::View& table, Shard& shard, bool ages_first, std::string& damage) {
  const Settings& settings = table.config->settings;
  if (!shard.cold() || RetainsAll(settings.retention)) return;
  ColdRows& cold = *shard.cold();
  std::vector<Pass> passes;
  std::vector<SegmentPtr> segments;
  ColdRows::Prepared prepared;
  table.rows->Visiting(shard, [&](Shard&) {
    passes = cold.passes(), segments = cold.segments();
    if (ages_first) passes.push_back({true, 1});
    prepared = std::exchange(cold.prepared, {});
  });
  if (prepared.config != table.config || prepared.passes != passes.size()) {
    prepared = {table.config, passes.size(), {}};
  }
  passes.push_back({false, settings.retention.decay});
  auto keep = [&](const Row& row) { return IsRetained(settings, row); };
  for (const SegmentPtr& segment : segments) {
    if (prepared.verdicts.count(segment->serial)) continue;
    std::vector<uint32_t> damaged;
    prepared.verdicts[segment->serial] = cold.Judge(segment, passes, keep, damaged);
    if (damaged.empty()) continue;
    std::lock_guard lock(shard);
    if (const Status status = Attempt([&] { cold.CheckDead(segment, damaged); }); !status.ok()) {
      damage = status.message;
    }
  }
  std::lock_guard lock(shard);
  cold.prepared = std::move(prepared);
}

size_t DecayAndEvictCold(const Table::View& table, Shard& shard) {
  const Settings& settings = table.config->settings;
  ColdRows& cold = *shard.cold();
  ColdRows::Prepared prepared = std::exchange(cold.prepared, {});
  if (prepared.config != table.config || prepared.passes != cold.passes().size()) prepared = {};
  if (settings.retention.decay != 1) {
    cold.AddPass({false, settings.retention.decay});
    cold.ChangeMarks([](uint8_t& marks) { marks = (marks | kChanged) & ~kUntouched; });
  }
  if (RetainsAll(settings.retention)) return 0;
  auto keep = [&](const Row& row) { return IsRetained(settings, row); };
  return SweepCold(shard, keep, std::move(prepared.verdicts));
}

// Rows go in this order: by score, then the longest unseen, then at random.
uint64_t Worth(const Settings& settings, const Row& row, uint64_t round) {
  const uint32_t bits = BitCast<uint32_t>(ScoreOf(settings, row));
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
    const size_t every = (shard.size() + shard.cold_rows()) / kSampledPerShard + 1;
    const uint64_t highest = ~uint64_t{0} / every, draw = Mix(~round);
    auto take = [&](const Row& row) {
      if (Mix(row.key ^ draw) > highest) return;
      const size_t bytes = shard.BytesOf(row);
      sample.emplace_back(Worth(table.config->settings, row, round), bytes * every);
      sampled_bytes += bytes * every;
    };
    shard.ForEach(take);
    if (shard.cold()) shard.cold()->ForEachReadable(take);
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
  const bool is_large = budget / table.config->layout.full_bytes >= kShards * kRowsOfFairSample;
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
    stats.rows += shard.size() + shard.cold_rows();
    stats.rows_on_disk += shard.cold_rows();
    stats.full_rows += shard.full_rows() + (shard.cold() ? shard.cold()->full_rows() : 0);
    stats.row_bytes += shard.hot_bytes() + shard.cold_bytes();
    stats.evicted_for_memory += shard.evicted_for_memory;
    if (!with_totals) return;
    shard.ForEach([&](const Row& row) {
      const Counts counts = CountsOf(row, rows->layout.has_counts());
      stats.show += counts.show;
      stats.click += counts.click;
      ++stats.rows_by_slot[int32_t{row.slot}];
    });
    if (!shard.cold()) return;
    const Totals& cold = shard.cold()->totals();
    stats.show += cold.show, stats.click += cold.click;
    for (const auto& [slot, count] : cold.rows_by_slot) stats.rows_by_slot[slot] += count;
  });
  for (const auto& file : rows->tier.files()) stats.disk_bytes += file->disk_bytes();
  stats.hits = rows->tier.hits, stats.misses = rows->tier.misses;
  stats.allocated_bytes = rows->pool.held();
  stats.generation = rows->generation;
  stats.step = rows->step;
  stats.halvings = rows->halvings();
  return stats;
}

void Age(Table& table, ShardRange shards) {
  constexpr Pass kDay{true, 1};
  table.view().rows->ForEachShard(shards, [&](Shard& shard) {
    shard.ForEach([&](Row& row) { kDay.ApplyTo(row, false); });
    if (shard.cold()) shard.cold()->AddPass(kDay);
  });
}

std::string PrepareShrink(Table& table, ShardRange shards, bool ages_first) {
  const Table::View now = table.view();
  Require(shards.first <= shards.end && shards.end <= kShards, "a table has ", kShards, " shards");
  std::string damage;
  for (size_t i = shards.first; i < shards.end; ++i) {
    Prepare(now, now.rows->shards[i], ages_first, damage);
  }
  return damage;
}

uint64_t DecayAndEvict(Table& table, ShardRange shards) {
  const Table::View now = table.view();
  const Settings& settings = now.config->settings;
  const Pass decay{false, settings.retention.decay};
  uint64_t evicted = 0;
  now.rows->ForEachShard(shards, [&](Shard& shard) {
    evicted += shard.Sweep([&](Row& row) {
      if (decay.decay != 1) {
        decay.ApplyTo(row, settings.counts);
        row.marks = (row.marks | kChanged) & ~kUntouched;
      }
      return IsRetained(settings, row);
    });
    if (shard.cold()) evicted += DecayAndEvictCold(now, shard);
  });
  return evicted;
}

void EnforceBudget(const Table::View& table) {
  Rows& rows = *table.rows;
  const uint64_t budget = table.config->settings.retention.max_bytes;
  if (budget == Retention().max_bytes || rows.replaying || rows.bytes() <= budget) return;
  std::lock_guard lock(rows.eviction);
  rows.last_evictions.clear();
  while (rows.bytes() > budget) {
    const Eviction eviction = rows.last_evictions.emplace_back(Decide(table, budget));
    Evict(table, eviction);
    if (eviction.cutoff == ~uint64_t{0}) break;  // all that is left is on disk, and damaged
  }
}

std::vector<Eviction> TakeEvictions(const Table::View& table) {
  std::lock_guard lock(table.rows->eviction);
  return std::exchange(table.rows->last_evictions, {});
}

void Evict(const Table::View& table, Eviction eviction) {
  table.rows->ForEachShard(eviction.shards, [&](Shard& shard) {
    auto keep = [&](const Row& row) {
      return Worth(table.config->settings, row, eviction.round) > eviction.cutoff;
    };
    shard.evicted_for_memory += shard.Sweep(keep) + SweepCold(shard, keep);
  });
}

}  // namespace tf_ps
