// A shard as bytes, for a server's snapshots, and the replay of a journal over them.
//
// A snapshot takes one shard at a time while changes go on, so each shard has its own position in
// the journal. On replay a shard ignores the changes that its snapshot already holds. That is exact
// because what a change does to a shard depends on no other shard. Eviction for memory does, so the
// journal records its decisions.
//
//   counts of short rows, full rows, deletions, deletions in an export, rows evicted: uint64
//   deletions: uint64[] | short rows | full rows, both as row.h lays them out
//   the rows' stamps in the same order, if the table decays
#ifndef CC_TABLE_SHARD_SNAPSHOT_H_
#define CC_TABLE_SHARD_SNAPSHOT_H_

#include <string_view>

#include "cc/table/table.h"

namespace tf_ps {

size_t ShardSnapshotBytes(const Table::View& table, size_t shard);

// Throws if the snapshot no longer has that `size`.
void WriteShardSnapshot(const Table::View& table, size_t shard, char* out, size_t size);

// Fills an empty shard. Throws, and changes nothing, if the snapshot is malformed.
void ReadShardSnapshot(const Table::View& table, size_t shard, std::string_view snapshot,
                       uint64_t position);

}  // namespace tf_ps

#endif  // CC_TABLE_SHARD_SNAPSHOT_H_
