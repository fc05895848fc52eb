#include "cc/table/shard_snapshot.h"

namespace tf_ps {
namespace {

struct Counts {
  uint64_t short_rows, full_rows, deletions, deletions_in_export, evicted_for_memory;
};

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

ShardSnapshot::ShardSnapshot(Table::View table, size_t shard)
    : table_(std::move(table)), shard_(ShardAt(table_, shard)) {
  std::lock_guard lock(shard_);
  Require(!shard_.copy(), "a snapshot of shard ", shard, " is under way already");
  stamp_bytes_ = shard_.stamp_bytes();
  deletions_.assign(shard_.deletions.begin(), shard_.deletions.end());
  deletions_in_export_ = shard_.deletions_in_export;
  evicted_for_memory_ = shard_.evicted_for_memory;
  shard_.BeginCopy();
}

ShardSnapshot::~ShardSnapshot() {
  if (done_) return;
  std::lock_guard lock(shard_);
  shard_.EndCopy();
}

std::string ShardSnapshot::NextPiece(size_t bytes) {
  Require(!done_, "this shard's snapshot has no more pieces");
  std::string short_rows, full_rows;
  {
    std::lock_guard lock(shard_);
    Shard::Copy& copy = *shard_.copy();
    copy.short_rows.Advance(bytes), copy.full_rows.Advance(bytes);
    short_rows = copy.short_rows.Take(), full_rows = copy.full_rows.Take();
    done_ = copy.short_rows.done() && copy.full_rows.done();
    if (done_) shard_.EndCopy();
  }

  const RowLayout& layout = table_.rules->layout;
  const Counts counts{short_rows.size() / (stamp_bytes_ + layout.short_bytes),
                      full_rows.size() / (stamp_bytes_ + layout.full_bytes), deletions_.size(),
                      std::exchange(deletions_in_export_, 0),
                      std::exchange(evicted_for_memory_, 0)};
  std::string piece, stamps;
  piece.reserve(sizeof counts + 8 * deletions_.size() + short_rows.size() + full_rows.size());
  piece.append(reinterpret_cast<const char*>(&counts), sizeof counts);
  piece.append(reinterpret_cast<const char*>(deletions_.data()), 8 * deletions_.size());
  deletions_ = {};
  for (auto [rows, row_bytes] :
       {std::pair{&short_rows, layout.short_bytes}, {&full_rows, layout.full_bytes}}) {
    for (size_t at = 0; at < rows->size(); at += stamp_bytes_ + row_bytes) {
      char* row = rows->data() + at + stamp_bytes_;
      if (Stage(row[offsetof(Row, stage)]) == Stage::kCounted) ClearWide(layout, row);
      piece.append(row, row_bytes);
      if (stamp_bytes_) stamps.append(row - stamp_bytes_, stamp_bytes_);
    }
  }
  piece += stamps;
  return piece;
}

void ReadShardSnapshot(const Table::View& table, size_t number, std::string_view snapshot,
                       uint64_t position, bool more) {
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
    Require(!shard.has_index(), "a shard has two snapshots");
    const size_t earlier = shard.deletions.size();
    shard.deletions.resize(earlier + counts.deletions);
    deletions.copy(reinterpret_cast<char*>(shard.deletions.data() + earlier), deletions.size());
    shard.deletions_in_export += counts.deletions_in_export;
    shard.evicted_for_memory += counts.evicted_for_memory;
    shard.snapshot_position = position;
    if (stamped) shard.AddStamps(layout.stamp_bytes);
    shard.Fill(short_rows, full_rows, stamps);
    if (!more) shard.EndFill();
  });
}

}  // namespace tf_ps
