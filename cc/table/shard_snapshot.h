// A shard as bytes, for a server's snapshots, and the replay of a journal over them.
//
// A snapshot takes one shard at a time while changes go on, so each shard has its own position in
// the journal. On replay a shard ignores the changes that its snapshot already holds. That is exact
// because what a change does to a shard depends on no other shard. Eviction for memory does, so the
// journal records its decisions.
//
// A shard is one or more pieces, which add up:
//
//   counts of short rows, full rows, deletions, deletions in an export, rows evicted: uint64
//   deletions: uint64[] | short rows | full rows, as in row.h but with a StoredHeader
//   the rows' stamps in the same order, if the table decays
//
// Before those may come pieces that name the segments of its cold rows; see cold_snapshot.h.
#ifndef CC_TABLE_SHARD_SNAPSHOT_H_
#define CC_TABLE_SHARD_SNAPSHOT_H_

#include <functional>
#include <string_view>

#include "cc/table/table.h"
#include "cc/table/tiering/cold_snapshot.h"

namespace tf_ps {

// A shard as it is when this is made. Until it is `done`, only pushes may change the shard.
class ShardSnapshot {
 public:
  // With `pins`, which must outlive it, it names the cold rows' segments. Otherwise it reads them.
  // It finishes the shard's sweeps at once, so call Rows::FinishUpkeep before.
  ShardSnapshot(Table::View table, size_t shard, Pins* pins = nullptr);
  ShardSnapshot(const ShardSnapshot&) = delete;
  ~ShardSnapshot();

  // Gives room for a piece of this size. It is called once, with no lock held.
  using Allocate = std::function<char*(size_t)>;
  // About `bytes` of rows, and any that pushes have changed since the last piece.
  void NextPiece(size_t bytes, const Allocate& allocate);
  bool done() const { return done_; }
  // The pieces do not hold this.
  uint64_t evicted_by_last_shrink() const { return evicted_by_last_shrink_; }
  // Whether the next piece is one for ReadSegmentsSnapshot.
  bool names_segments() const { return pins_ && cold_ && !cold_->done(); }

 private:
  // Each row follows its stamps.
  void Encode(std::string& short_rows, std::string& full_rows, const Allocate& allocate);

  const Table::View table_;
  Shard& shard_;
  Pins* const pins_;
  std::optional<ColdSnapshot> cold_;
  size_t stamp_bytes_;
  std::vector<uint64_t> deletions_;
  uint64_t deletions_in_export_, evicted_for_memory_, evicted_by_last_shrink_;
  bool done_ = false;
};

// Adds a piece to a shard that began empty, and cannot be used while `more` are to come. Throws,
// and changes nothing, if the piece is malformed.
void ReadShardSnapshot(const Table::View& table, size_t shard, std::string_view piece,
                       uint64_t position, bool more, uint64_t evicted_by_last_shrink = 0);
void ReadSegmentsSnapshot(const Table::View& table, size_t shard, std::string_view piece,
                          Pins& pins);

}  // namespace tf_ps

#endif  // CC_TABLE_SHARD_SNAPSHOT_H_
