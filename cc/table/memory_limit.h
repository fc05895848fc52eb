// A bound on the memory of all tables of this process, so that a server refuses new keys before the
// kernel ends it.
#ifndef CC_TABLE_MEMORY_LIMIT_H_
#define CC_TABLE_MEMORY_LIMIT_H_

#include <functional>
#include <optional>
#include <shared_mutex>

#include "cc/table/table.h"

namespace tf_ps {

// There is none until this is called.
void SetMemoryLimit(uint64_t bytes);

// Throws if so many more bytes would pass the limit.
void CheckRoom(uint64_t bytes);

// Throws if giving every row its stamps would pass the limit.
void CheckRoomForStamps(const Table::View& table);

// Room for one change. Keep it until the change is made: changes that run at once then stay within
// the limit together.
class Reservation {
 public:
  // The stage that the change gives the probe's key, whose row may be null. None: no row.
  using StageAfter = std::function<std::optional<Stage>(const Probe& probe, const Row* row)>;

  // Throws if the change would pass the limit. One that needs no more memory never does, even above
  // the limit. `keys` are `stride` bytes apart.
  Reservation(const Table::View& table, const void* keys, size_t count, size_t stride,
              const StageAfter& stage_after);
  Reservation(const Reservation&) = delete;
  ~Reservation();

 private:
  uint64_t bytes_ = 0;
  std::shared_lock<std::shared_mutex> beside_others_;
  std::unique_lock<std::shared_mutex> alone_;
};

}  // namespace tf_ps

#endif  // CC_TABLE_MEMORY_LIMIT_H_
