#ifndef CC_TABLE_ROWS_INDEX_REBUILD_H_
#define CC_TABLE_ROWS_INDEX_REBUILD_H_

#include "cc/table/rows/key_index.h"

namespace tf_ps {

// An index that is built a piece at a time, beside the one in use. It gets its pages, then an entry
// for each row, and then the two are swapped and the old one's pages go back.
struct IndexRebuild {
  enum class Phase { kAllocating, kIndexing, kFreeing };

  IndexRebuild(const KeyIndex& in_use, size_t bucket_count)
      : index(in_use.EmptyTwin()), bucket_count(bucket_count) {}
  IndexRebuild(const IndexRebuild&) = delete;
  ~IndexRebuild() {
    while (index.RemovePage()) continue;
  }

  // Tell it of each change to the index in use.
  void Insert(uint64_t hash, uint32_t ref) {
    if (HasPassed(ref)) index.Insert(hash, ref);
  }
  void Erase(uint64_t hash, uint32_t ref) {
    if (HasPassed(ref)) index.Erase(index.EntryOf(hash, ref));
  }

  bool HasPassed(uint32_t ref) const { return phase == Phase::kIndexing && ref < next; }

  KeyIndex index;
  const size_t bucket_count;
  Phase phase = Phase::kAllocating;
  uint32_t next = 0;  // the rows before this reference have their entries
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_INDEX_REBUILD_H_
