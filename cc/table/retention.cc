#include "cc/table/retention.h"

#include <algorithm>

#include "cc/base/status.h"

namespace tf_ps {
namespace {

// The lowest tenth of a shard with this many rows is all but that of its table.
constexpr size_t kRowsOfFairSample = 4096;
constexpr Pass kDay{true, 1};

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

void BeginColdEviction(Shard& shard, uint64_t& evicted, const ColdRows::Keep& keep,
                       ColdRows::Verdicts verdicts = {}) {
  shard.cold()->BeginEviction(keep, std::move(verdicts), [&](uint64_t key, uint8_t marks) {
    shard.NoteDeletion(key, marks);
    ++evicted;
  });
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
    if (ages_first) passes.push_back(kDay);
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

void DecayAndEvictCold(const Table::View& table, Shard& shard) {
  const Settings& settings = table.config->settings;
  ColdRows& cold = *shard.cold();
  ColdRows::Prepared prepared = std::exchange(cold.prepared, {});
  if (prepared.config != table.config || prepared.passes != cold.passes().size()) prepared = {};
  if (settings.retention.decay != 1) {
    cold.AddPass({false, settings.retention.decay});
    cold.ChangeMarks([](uint8_t marks) { return (marks | kChanged) & ~kUntouched; });
  }
  if (RetainsAll(settings.retention)) return;
  auto keep = [&](const Row& row) { return IsRetained(settings, row); };
  BeginColdEviction(shard, shard.evicted_by_last_shrink, keep, std::move(prepared.verdicts));
}

// Rows go in this order: by score, then the longest unseen, then at random.
uint64_t Worth(const Settings& settings, const Row& row, uint64_t round) {
  const uint32_t bits = BitCast<uint32_t>(ScoreOf(settings, row));
  const uint64_t score = bits >> 31 ? ~bits : bits | 1u << 31;
  const uint64_t recency = 255 - std::min<uint64_t>(row.unseen_days, 255);
  return score << 32 | recency << 24 |
         Draw(Purpose::kEviction, settings.seed, row.key, round) >> 40;
}

// Calls `take(row, weight)` for all rows of a small shard, and a sample of a large one. It goes by
// key, so that where rows lie makes no difference.
template <class Take>
void Sample(Shard& shard, uint64_t round, Take take) {
  constexpr size_t kSampled = 2048, kTags = 256;
  const size_t every = (shard.size() + shard.cold_rows()) / kSampled + 1;
  // The index can name the rows of one tag, so that the others need not be read.
  const bool by_tag = every >= kTags;
  const uint8_t tag = 2 + round % (kTags - 2);  // 0 is not used, and 1 stands for it too
  const uint64_t highest = ~uint64_t{0} / every * (by_tag ? kTags : 1), draw = Mix(~round);
  auto offer = [&](const Row& row) {
    if (by_tag && KeyIndex::Tag(Mix(row.key)) != tag) return;
    if (Mix(row.key ^ draw) <= highest) take(row, every);
  };
  if (by_tag) {
    for (const Row* row : shard.RowsWithTag(tag)) offer(*row);
  } else {
    shard.FinishSweeps();
    shard.ForEach(offer);
  }
  if (shard.cold()) shard.cold()->ForEachReadable(offer);
}

// The worth up to which rows must go to free `share` of the bytes.
uint64_t Cutoff(const Table::View& table, ShardRange shards, double share, uint64_t round) {
  std::vector<std::pair<uint64_t, size_t>> sample;
  double sampled_bytes = 0;
  table.rows->ForEachShard(shards, [&](Shard& shard) {
    Sample(shard, round, [&](const Row& row, size_t weight) {
      const size_t bytes = shard.BytesOf(row) * weight;
      sample.emplace_back(Worth(table.config->settings, row, round), bytes);
      sampled_bytes += bytes;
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

// Returns false if all that were decided are complete.
bool AdvanceEvictions(Rows& rows) {
  for (Shard& shard : rows.shards) {
    if (!shard.had_upkeep()) continue;
    shard.LetOthersIn();
    std::lock_guard lock(shard);
    if (shard.IsSweeping(shard.evicted_for_memory)) return shard.AdvanceSweep(Shard::rows_in_piece);
  }
  return false;
}

void BeginTotals(Shard& shard, bool has_counts, const std::shared_ptr<Stats>& stats) {
  shard.BeginSweep([=](const Row& row) {
    const Counts counts = CountsOf(row, has_counts);
    stats->show += counts.show;
    stats->click += counts.click;
    ++stats->rows_by_slot[int32_t{row.slot}];
    return true;
  });
  if (!shard.cold()) return;
  const Totals& cold = shard.cold()->totals();
  stats->show += cold.show, stats->click += cold.click;
  for (const auto& [slot, count] : cold.rows_by_slot) stats->rows_by_slot[slot] += count;
}

}  // namespace

Stats Measure(const Table& table, bool with_totals) {
  const auto rows = table.view(true).rows;
  const auto shared = std::make_shared<Stats>();  // with a sweep, which outlives an exception
  Stats& stats = *shared;
  for (size_t i = 0; i < kShards; ++i) {
    if (with_totals) rows->FinishUpkeep({i, i + 1});
    rows->Visiting(rows->shards[i], [&](Shard& shard) {
      if (with_totals) shard.FinishSweeps();
      stats.rows += shard.size() + shard.cold_rows();
      stats.rows_on_disk += shard.cold_rows();
      stats.full_rows += shard.full_rows() + (shard.cold() ? shard.cold()->full_rows() : 0);
      stats.row_bytes += shard.hot_bytes() + shard.cold_bytes();
      stats.evicted_for_memory += shard.evicted_for_memory;
      if (with_totals) BeginTotals(shard, rows->layout.has_counts(), shared);
    });
    if (with_totals) rows->FinishUpkeep({i, i + 1});
  }
  for (const auto& file : rows->tier.files()) stats.disk_bytes += file->disk_bytes();
  stats.hits = rows->tier.hits, stats.misses = rows->tier.misses;
  stats.allocated_bytes = rows->pool.held();
  stats.generation = rows->generation;
  stats.step = rows->step;
  stats.halvings = rows->halvings();
  return stats;
}

std::string PrepareShrink(Table& table, ShardRange shards, bool ages) {
  const Table::View now = table.view();
  shards.Check();
  std::string damage;
  for (size_t i = shards.first; i < shards.end; ++i) {
    Prepare(now, now.rows->shards[i], ages, damage);
  }
  return damage;
}

void BeginShrink(Table& table, ShardRange shards, bool ages, bool evicts) {
  const Table::View now = table.view();
  auto keep = [config = now.config, ages, evicts](Row& row) {
    const Settings& settings = config->settings;
    if (ages) kDay.ApplyTo(row, false);
    if (!evicts) return true;
    if (const Pass decay{false, settings.retention.decay}; decay.decay != 1) {
      decay.ApplyTo(row, settings.counts);
      row.marks = (row.marks | kChanged) & ~kUntouched;
    }
    return IsRetained(settings, row);
  };
  now.rows->ForEachShard(shards, [&](Shard& shard) {
    uint64_t& evicted = shard.evicted_by_last_shrink;
    if (shard.IsSweeping(evicted)) shard.FinishSweeps();
    if (shard.cold()) shard.cold()->FinishEviction();
    evicted = 0;
    shard.BeginSweep(keep, evicts ? &evicted : nullptr);
    if (shard.cold() && ages) shard.cold()->AddPass(kDay);
    if (shard.cold() && evicts) DecayAndEvictCold(now, shard);
  });
}

uint64_t FinishShrink(Table& table, ShardRange shards) {
  const std::shared_ptr<Rows> rows = table.view(true).rows;
  rows->FinishUpkeep(shards);
  uint64_t evicted = 0;
  for (size_t i = shards.first; i < shards.end; ++i) {
    std::lock_guard lock(rows->shards[i]);
    evicted += rows->shards[i].evicted_by_last_shrink;
  }
  return evicted;
}

void EnforceBudget(const Table::View& table) {
  Rows& rows = *table.rows;
  const uint64_t budget = table.config->settings.retention.max_bytes;
  if (budget == Retention().max_bytes || rows.replaying || rows.bytes() <= budget) return;
  std::lock_guard lock(rows.eviction);
  rows.last_evictions.clear();
  const KeepSubnormals as_in_a_sweep;
  while (rows.bytes() > budget) {
    // So it decides just when, and what, it would if evictions took no time. It does not wait for a
    // shrink, whose rows in one shard count as they would have just before.
    if (AdvanceEvictions(rows) || rows.bytes() <= budget) continue;
    // All that is left is on disk, and damaged.
    if (!rows.last_evictions.empty() && rows.last_evictions.back().cutoff == ~uint64_t{0}) break;
    Evict(table, rows.last_evictions.emplace_back(Decide(table, budget)));
  }
}

std::vector<Eviction> TakeEvictions(const Table::View& table) {
  std::lock_guard lock(table.rows->eviction);
  return std::exchange(table.rows->last_evictions, {});
}

void Evict(const Table::View& table, Eviction eviction) {
  auto keep = [config = table.config, eviction](const Row& row) {
    return Worth(config->settings, row, eviction.round) > eviction.cutoff;
  };
  table.rows->ForEachShard(eviction.shards, [&](Shard& shard) {
    shard.BeginSweep(keep, &shard.evicted_for_memory);
    if (!shard.cold()) return;
    BeginColdEviction(shard, shard.evicted_for_memory, keep);
    shard.cold()->FinishEviction();  // which takes less than reading them did
  });
}

}  // namespace tf_ps
