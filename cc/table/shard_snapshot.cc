#include "cc/table/shard_snapshot.h"

#include "cc/table/tiering/spilling.h"

namespace tf_ps {
namespace {

struct Sizes {
  uint64_t short_rows, full_rows, deletions, deletions_in_export, evicted_for_memory;
};

Shard& ShardAt(const Table::View& table, size_t number) {
  Require(number < kShards, "there is no shard ", number);
  return table.rows->shards[number];
}

size_t StoredBytes(const RowLayout& layout, bool full) {
  return sizeof(StoredHeader) + layout.BytesOf(full) - layout.header_bytes;
}

void Put(char*& out, const void* bytes, size_t size) {
  out = std::copy_n(static_cast<const char*>(bytes), size, out);
}

std::string_view Take(std::string_view& snapshot, uint64_t count, size_t stride) {
  Require(count <= snapshot.size() / stride, "a shard's snapshot is cut short");
  const std::string_view taken = snapshot.substr(0, count * stride);
  snapshot.remove_prefix(taken.size());
  return taken;
}

void CheckRows(std::string_view rows, size_t stride, bool full, size_t shard) {
  for (size_t at = 0; at < rows.size(); at += stride) {
    const StoredHeader row = HeaderAt(&rows[at]);
    const bool fits = full ? row.stage == Stage::kFull : row.stage < Stage::kFull;
    Require(fits && ShardOf(Mix(row.key)) == shard, "a shard's snapshot has a misplaced row");
  }
}

}  // namespace

ShardSnapshot::ShardSnapshot(Table::View table, size_t shard, Pins* pins)
    : table_(std::move(table)), shard_(ShardAt(table_, shard)), pins_(pins) {
  std::lock_guard lock(shard_);
  Require(!shard_.copy(), "a snapshot of shard ", shard, " is under way already");
  shard_.FinishSweeps();
  stamp_bytes_ = shard_.stamp_bytes();
  deletions_.assign(shard_.deletions.begin(), shard_.deletions.end());
  deletions_in_export_ = shard_.deletions_in_export;
  evicted_for_memory_ = shard_.evicted_for_memory;
  evicted_by_last_shrink_ = shard_.evicted_by_last_shrink;
  if (shard_.cold()) cold_.emplace(*shard_.cold());
  shard_.BeginCopy();
}

ShardSnapshot::~ShardSnapshot() {
  if (done_) return;
  std::lock_guard lock(shard_);
  shard_.EndCopy();
  if (cold_) cold_->Abandon();
}

void ShardSnapshot::NextPiece(size_t bytes, const Allocate& allocate) {
  Require(!done_, "this shard's snapshot has no more pieces");
  auto copy_cold_index = [&] {
    std::lock_guard lock(shard_);
    return cold_->CopyIndex(Shard::rows_in_piece);
  };
  while (cold_ && copy_cold_index()) shard_.LetOthersIn();
  if (names_segments()) {
    const std::string piece = cold_->NextPiece(bytes, *pins_);
    return void(piece.copy(allocate(piece.size()), piece.size()));
  }
  std::string short_rows, full_rows;
  if (cold_ && !cold_->done()) {
    cold_->NextRows(bytes, [&](Row& row) {
      const bool full = row.stage == Stage::kFull;
      const size_t size = stamp_bytes_ + table_.config->layout.BytesOf(full);
      (full ? full_rows : short_rows).append(row.At<char>(0) - stamp_bytes_, size);
    });
  } else {
    std::lock_guard lock(shard_);
    Shard::Copy& copy = *shard_.copy();
    copy.short_rows.Advance(bytes), copy.full_rows.Advance(bytes);
    short_rows = copy.short_rows.Take(), full_rows = copy.full_rows.Take();
    done_ = copy.short_rows.done() && copy.full_rows.done();
    if (done_) shard_.EndCopy();
  }
  Encode(short_rows, full_rows, allocate);
}

void ShardSnapshot::Encode(std::string& short_rows, std::string& full_rows,
                           const Allocate& allocate) {
  const RowLayout& layout = table_.config->layout;
  const Sizes sizes{short_rows.size() / (stamp_bytes_ + layout.short_bytes),
                    full_rows.size() / (stamp_bytes_ + layout.full_bytes), deletions_.size(),
                    std::exchange(deletions_in_export_, 0), std::exchange(evicted_for_memory_, 0)};
  const size_t stamps_at = sizeof sizes + 8 * sizes.deletions +
                           sizes.short_rows * StoredBytes(layout, false) +
                           sizes.full_rows * StoredBytes(layout, true);
  char* out = allocate(stamps_at + (sizes.short_rows + sizes.full_rows) * stamp_bytes_);
  char* stamps = out + stamps_at;
  Put(out, &sizes, sizeof sizes);
  Put(out, deletions_.data(), 8 * deletions_.size());
  deletions_ = {};
  for (auto [rows, row_bytes] :
       {std::pair{&short_rows, layout.short_bytes}, {&full_rows, layout.full_bytes}}) {
    const size_t rest = row_bytes - layout.header_bytes;
    for (size_t at = 0; at < rows->size(); at += stamp_bytes_ + row_bytes) {
      Row& row = *reinterpret_cast<Row*>(rows->data() + at + stamp_bytes_);
      // A row that is only counted has not written this room, which may hold a removed row's bytes.
      if (row.stage == Stage::kCounted) std::memset(row.At<char>(layout.header_bytes), 0, rest);
      new (out) StoredHeader(HeaderOf(row, layout.has_counts()));
      out += sizeof(StoredHeader);
      Put(out, row.At<char>(layout.header_bytes), rest);
      Put(stamps, rows->data() + at, stamp_bytes_);
    }
  }
}

void ReadShardSnapshot(const Table::View& table, size_t number, std::string_view snapshot,
                       uint64_t position, bool more, uint64_t evicted_by_last_shrink) {
  const RowLayout& layout = table.config->layout;
  const size_t short_bytes = StoredBytes(layout, false), full_bytes = StoredBytes(layout, true);
  Sizes sizes;
  std::memcpy(&sizes, Take(snapshot, 1, sizeof sizes).data(), sizeof sizes);
  const std::string_view deletions = Take(snapshot, sizes.deletions, 8);
  const std::string_view short_rows = Take(snapshot, sizes.short_rows, short_bytes);
  const std::string_view full_rows = Take(snapshot, sizes.full_rows, full_bytes);
  const bool stamped = !snapshot.empty() || table.rows->halvings();
  const std::string_view stamps =
      Take(snapshot, stamped ? sizes.short_rows + sizes.full_rows : 0, layout.stamp_bytes);
  Require(snapshot.empty() && sizes.deletions_in_export <= sizes.deletions,
          "a shard's snapshot does not fit its table");
  CheckRows(short_rows, short_bytes, false, number);
  CheckRows(full_rows, full_bytes, true, number);

  table.rows->Visiting(ShardAt(table, number), [&](Shard& shard) {
    Require(!shard.has_index(), "a shard has two snapshots");
    const size_t earlier = shard.deletions.size();
    shard.deletions.resize(earlier + sizes.deletions);
    deletions.copy(reinterpret_cast<char*>(shard.deletions.data() + earlier), deletions.size());
    shard.deletions_in_export += sizes.deletions_in_export;
    shard.evicted_for_memory += sizes.evicted_for_memory;
    shard.evicted_by_last_shrink = evicted_by_last_shrink;
    shard.snapshot_position = position;
    if (stamped) shard.AddStamps(layout.stamp_bytes);
    shard.Fill(short_rows, full_rows, stamps);
    if (!more) shard.EndFill();
  });
  if (!more) Spill(*table.rows, ~size_t{0});
}

void ReadSegmentsSnapshot(const Table::View& table, size_t number, std::string_view piece,
                          Pins& pins) {
  if (table.rows->tier.TurnOn()) KeepInBackground(table.rows);
  table.rows->Visiting(ShardAt(table, number), [&](Shard& shard) {
    ColdSnapshot::Read(table.rows->ColdOf(shard), piece, pins);
  });
}

}  // namespace tf_ps
