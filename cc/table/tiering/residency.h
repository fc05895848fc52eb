#ifndef CC_TABLE_TIERING_RESIDENCY_H_
#define CC_TABLE_TIERING_RESIDENCY_H_

#include <shared_mutex>

#include "cc/table/rows/rows.h"

namespace tf_ps {

// Has the rows of a request's keys in memory until End, so that the request need not know of the
// disk. The missing ones are read together, under no shard's lock. No value changes.
class Residency {
 public:
  enum class Use {
    kPull,
    kPush,
    kWrite,  // such as a load: its rows go back to the disk first, and push no others out
    kMerge,  // the same, for a change that has begun and cannot be refused
    kErase,
  };

  // Throws if a row is damaged, or if a change needs room that a full disk does not leave. `keys`
  // are `stride` bytes apart.
  Residency(Rows& rows, const void* keys, size_t count, size_t stride, Use use)
      : rows_(rows), use_(use), staying_(rows.tier.moves), is_tiered_(rows.tier.is_on()) {
    if (is_tiered_) Fetch(keys, count, stride);
  }

  // False for a pull while the disk is full: it must then read its cold rows where they are.
  bool is_complete() const { return is_complete_; }

  // Makes room again.
  void End();

 private:
  void Fetch(const void* keys, size_t count, size_t stride);
  void Promote(ColdBatch& batch, const std::vector<Probe>& wanted);

  Rows& rows_;
  const Use use_;
  std::shared_lock<MoveLock> staying_;
  const bool is_tiered_;
  bool is_complete_ = true;
  std::vector<Probe> absent_;  // from memory, at first
};

// Calls `visit(i, row)` for each of these keys of a locked shard whose row is on disk, and leaves
// that there.
void VisitCold(Shard& shard, const std::vector<uint64_t>& keys,
               const std::function<void(size_t, Row&)>& visit);

}  // namespace tf_ps

#endif  // CC_TABLE_TIERING_RESIDENCY_H_
