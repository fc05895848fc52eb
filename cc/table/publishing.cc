#include "cc/table/publishing.h"

namespace tf_ps {

std::vector<uint64_t> BeginExport(Table& table, ShardRange shards) {
  std::vector<uint64_t> deletions;
  table.view().rows->ForEachShard(shards, [&](Shard& shard) {
    shard.ForEach([](Row& row) { row.marks &= kStoredMarks; });
    shard.deletions_in_export = shard.deletions.size();
    for (const uint64_t key : shard.deletions) {
      // Evicted during the last export, and back in time to be part of it.
      const Row* row = shard.Find(Mix(key), key);
      if (!row || !(row->marks & kPublished)) deletions.push_back(key);
    }
  });
  return deletions;
}

bool Selects(const Selection& selection, const Score& score, Row& row,
             std::vector<uint64_t>& withdrawn) {
  using Kind = Selection::Kind;
  if (selection.kind == Kind::kAll) return row.show >= selection.min_show;
  const bool live = row.stage != Stage::kCounted &&
                    score.Of(row.show, row.click) >= selection.min_score &&
                    row.unseen_days <= selection.max_unseen_days;
  if (selection.kind == Kind::kLive) return live && row.show >= selection.min_show;
  if (!live) {
    if (!(row.marks & kPublished)) return false;
    row.marks |= kWithdrawn;
    if (selection.kind == Kind::kDelta) withdrawn.push_back(uint64_t{row.key});
    return false;
  }
  const bool due = !(row.marks & kPublished) || (row.marks & kRewritten) ||
                   ((row.marks & kChanged) && row.delta_score >= selection.min_delta_score);
  if (selection.kind == Kind::kDelta && !due) return false;
  row.marks |= kExported | kUntouched;
  return true;
}

void CommitExport(Table& table, ShardRange shards) {
  table.view().rows->ForEachShard(shards, [](Shard& shard) {
    shard.ForEach([](Row& row) {
      if (row.marks & kUntouched) {
        row.marks &= ~(kChanged | kRewritten);
        row.delta_score = 0;
      }
      if (row.marks & kExported) row.marks |= kPublished;
      if (row.marks & kWithdrawn) row.marks &= ~kPublished;
      row.marks &= kStoredMarks;
    });
    const auto sent = shard.deletions.begin() + std::exchange(shard.deletions_in_export, 0);
    shard.deletions.erase(shard.deletions.begin(), sent);
    shard.deletions.shrink_to_fit();
  });
}

std::vector<uint64_t> PendingDeletions(const Table& table) {
  std::vector<uint64_t> keys;
  table.view().rows->ForEachShard([&](const Shard& shard) {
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
