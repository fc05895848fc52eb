#include "cc/table/shard_snapshot.h"

namespace tf_ps {
namespace {

struct Counts {
  uint64_t short_rows, full_rows, deletions, deletions_in_export, evicted_for_memory;
};

size_t SizeOf(const Shard& shard) {
  return sizeof(Counts) + 8 * shard.deletions.size() + shard.bytes();
}

Shard& ShardAt(const Table::View& table, size_t number) {
  Require(number < kShards, "there is no shard ", number);
  return table.rows->shards[number];
}

std::string_view Take(std::string_view& snapshot, uint64_t count, size_t stride) {
  Require(count <= snapshot.size() / stride, "a shard's snapshot is cut short");
  const std::string_view taken = snapshot.substr(0, count * stride);
  snapshot.remove_prefix(taken.size());
  return taken;
}

void CheckRows(std::string_view rows, size_t stride, bool full, size_t shard) {
  for (size_t at = 0; at < rows.size(); at += stride) {
    Row row;
    std::memcpy(&row, &rows[at], sizeof row);
    const bool fits = full ? row.stage == Stage::kFull : row.stage < Stage::kFull;
    Require(fits && ShardOf(Mix(row.key)) == shard, "a shard's snapshot has a misplaced row");
  }
}

// A row that is only counted has not written this room, which may still hold a removed row's bytes.
void ClearWide(const RowLayout& layout, char* row) {
  if (layout.wide_updates) std::memset(row + layout.wide_updates, 0, 4);
  std::memset(row + layout.wide, 0, layout.wide_state - layout.wide);
  std::memset(row + layout.wide_state, 0, 4 * layout.wide_state_width);
}

}  // namespace

size_t ShardSnapshotBytes(const Table::View& table, size_t number) {
  const Shard& shard = ShardAt(table, number);
  std::lock_guard lock(shard.mutex);
  return SizeOf(shard);
}

void WriteShardSnapshot(const Table::View& table, size_t number, char* out, size_t size) {
  const RowLayout& layout = table.rules->layout;
  const Shard& shard = ShardAt(table, number);
  std::lock_guard lock(shard.mutex);
  const Counts counts{shard.size() - shard.full_rows(), shard.full_rows(), shard.deletions.size(),
                      shard.deletions_in_export, shard.evicted_for_memory};
  Require(size == SizeOf(shard), "a shard changed while its snapshot was being taken");
  auto put = [&](const void* from, size_t bytes) {
    out = std::copy_n(static_cast<const char*>(from), bytes, out);
  };
  put(&counts, sizeof counts);
  put(shard.deletions.data(), 8 * counts.deletions);
  shard.ForEach([&](const Row& row) {
    char* const copy = out;
    put(&row, row.stage == Stage::kFull ? layout.full_bytes : layout.short_bytes);
    if (row.stage == Stage::kCounted) ClearWide(layout, copy);
  });
  if (const size_t bytes = shard.stamp_bytes()) {
    shard.ForEach([&](Row& row) { put(row.At<char>(0) - bytes, bytes); });
  }
}

void ReadShardSnapshot(const Table::View& table, size_t number, std::string_view snapshot,
                       uint64_t position) {
  const RowLayout& layout = table.rules->layout;
  Counts counts;
  std::memcpy(&counts, Take(snapshot, 1, sizeof counts).data(), sizeof counts);
  const std::string_view deletions = Take(snapshot, counts.deletions, 8);
  const std::string_view short_rows = Take(snapshot, counts.short_rows, layout.short_bytes);
  const std::string_view full_rows = Take(snapshot, counts.full_rows, layout.full_bytes);
  const bool stamped = !snapshot.empty() || table.rows->halvings();
  const std::string_view stamps =
      Take(snapshot, stamped ? counts.short_rows + counts.full_rows : 0, layout.stamp_bytes);
  Require(snapshot.empty() && counts.deletions_in_export <= counts.deletions,
          "a shard's snapshot does not fit its table");
  CheckRows(short_rows, layout.short_bytes, false, number);
  CheckRows(full_rows, layout.full_bytes, true, number);

  table.rows->Visiting(ShardAt(table, number), [&](Shard& shard) {
    Require(shard.size() == 0, "a shard has two snapshots");
    shard.deletions.resize(counts.deletions);
    deletions.copy(reinterpret_cast<char*>(shard.deletions.data()), deletions.size());
    shard.deletions_in_export = counts.deletions_in_export;
    shard.evicted_for_memory = counts.evicted_for_memory;
    shard.snapshot_position = position;
    if (stamped) shard.AddStamps(layout.stamp_bytes);
    shard.Fill(short_rows, full_rows, stamps);
  });
}

}  // namespace tf_ps
