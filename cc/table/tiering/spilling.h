// Moves rows from memory to the disk, and keeps that tidy. Hold none of the table's locks.
#ifndef CC_TABLE_TIERING_SPILLING_H_
#define CC_TABLE_TIERING_SPILLING_H_

#include "cc/table/rows/rows.h"

namespace tf_ps {

// Sends the least used rows to the disk until the others fit their memory, or about `most_bytes`
// have gone. If the disk is full they stay, and the tier has the cause. Returns whether any went.
bool Spill(Rows& rows, size_t most_bytes);

// Sends these keys' rows, if the table is over its memory. They come shard by shard.
void SpillKeys(Rows& rows, const std::vector<Probe>& keys);

// Merges a few segments, if the dead rows on disk exceed this share of all the live ones' bytes, or
// there are too many segments. Returns whether it did.
bool Reclaim(Rows& rows, double dead_share);

// Afterwards the disk has no byte of a row that was dead before, unless a snapshot holds it.
void EraseDeadRows(Rows& rows);

// From now on a thread of the process spills, reclaims and tidies for it.
void KeepInBackground(std::weak_ptr<Rows> rows);

}  // namespace tf_ps

#endif  // CC_TABLE_TIERING_SPILLING_H_
