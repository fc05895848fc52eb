#include "cc/table/publishing.h"

#include "cc/base/status.h"
#include "cc/table/tiering/residency.h"

namespace tf_ps {
namespace {

// The marks after an export. It has spent the delta score of a row that was kUntouched.
uint8_t Committed(uint8_t marks) {
  const uint8_t gained = marks & kExported ? kPublished : 0;
  const uint8_t lost =
      (marks & kUntouched ? kChanged | kRewritten : 0) | (marks & kWithdrawn ? kPublished : 0);
  return (marks | gained) & ~(lost | kExportMarks);
}

}  // namespace

std::vector<uint64_t> BeginExport(Table& table, ShardRange shards) {
  std::vector<uint64_t> deletions;
  table.view().rows->ForEachShard(shards, [&](Shard& shard) {
    shard.FinishSweeps();
    // Evicted during the last export, and back in time to be part of it.
    const std::vector<uint64_t> keys(shard.deletions.begin(), shard.deletions.end());
    std::vector<bool> is_back(keys.size());
    // A pass that has begun must end. If a row is damaged, the export's scan says so.
    Attempt([&] {
      VisitCold(shard, keys, [&](size_t i, Row& row) { is_back[i] = row.marks & kPublished; });
    });
    for (size_t i = 0; i < keys.size(); ++i) {
      if (i + 16 < keys.size()) PrefetchLine(shard.BucketOf(Mix(keys[i + 16])));
      const Row* row = shard.Find(Mix(keys[i]), keys[i]);
      if (!(row ? row->marks & kPublished : is_back[i])) deletions.push_back(keys[i]);
    }
    shard.deletions_in_export = keys.size();
    shard.BeginSweep([](Row& row) { return row.marks &= ~kExportMarks, true; });
    if (shard.cold())
      shard.cold()->ChangeMarks([](uint8_t marks) { return marks & ~kExportMarks; });
  });
  return deletions;
}

bool Selects(const Selection& selection, const Settings& settings, Row& row,
             std::vector<uint64_t>& withdrawn) {
  using Kind = Selection::Kind;
  const Counts counts = CountsOf(row, settings.counts);
  if (selection.kind == Kind::kAll) return counts.show >= selection.min_show;
  const bool live = row.stage != Stage::kCounted &&
                    settings.score.Of(counts.show, counts.click) >= selection.min_score &&
                    row.unseen_days <= selection.max_unseen_days;
  if (selection.kind == Kind::kLive) return live && counts.show >= selection.min_show;
  if (!live) {
    if (!(row.marks & kPublished)) return false;
    row.marks |= kWithdrawn;
    if (selection.kind == Kind::kDelta) withdrawn.push_back(uint64_t{row.key});
    return false;
  }
  const bool due = !(row.marks & kPublished) || (row.marks & kRewritten) ||
                   ((row.marks & kChanged) && counts.delta_score >= selection.min_delta_score);
  if (selection.kind == Kind::kDelta && !due) return false;
  row.marks |= kExported | kUntouched;
  return true;
}

void CommitExport(Table& table, ShardRange shards) {
  const Table::View now = table.view();
  now.rows->ForEachShard(shards, [&](Shard& shard) {
    shard.BeginSweep([has_counts = now.config->settings.counts](Row& row) {
      if (row.marks & kUntouched && has_counts) CountsIn(row).delta_score = 0;
      row.marks = Committed(row.marks);
      return true;
    });
    if (shard.cold()) {
      shard.cold()->ChangeMarks([](uint8_t marks) {
        return Committed(marks) | (marks & kUntouched ? ColdRows::kScoreSpent : 0);
      });
    }
    const auto sent = shard.deletions.begin() + std::exchange(shard.deletions_in_export, 0);
    shard.deletions.erase(shard.deletions.begin(), sent);
    shard.deletions.shrink_to_fit();
  });
}

std::vector<uint64_t> PendingDeletions(const Table& table) {
  std::vector<uint64_t> keys;
  const std::shared_ptr<Rows> rows = table.view().rows;
  rows->FinishUpkeep();
  rows->ForEachShard([&](Shard& shard) {
    shard.FinishSweeps();
    keys.insert(keys.end(), shard.deletions.begin(), shard.deletions.end());
  });
  // Callers page through the list, and a restart must not reorder it under them.
  std::sort(keys.begin(), keys.end());
  return keys;
}

void AddPendingDeletions(Table& table, const uint64_t* keys, size_t count) {
  table.view(true).rows->ForRunsOf(keys, count, sizeof *keys, [](Run run) {
    for (const Probe& probe : run) run.ShardOf(probe).deletions.push_back(probe.key);
  });
}

}  // namespace tf_ps
