#ifndef CC_TABLE_TIERING_TIER_H_
#define CC_TABLE_TIERING_TIER_H_

#include <pthread.h>

#include <atomic>
#include <limits>

#include "cc/disk/extent_file.h"

namespace tf_ps {

struct Tiering {
  static constexpr uint64_t kOff = std::numeric_limits<uint64_t>::max();

  uint64_t memory_bytes = kOff;  // for the rows on this server
  std::string directory;
  bool is_durable = false;  // snapshots may name its files
};

// Requests share it for as long as their rows must stay where they are. Rows go to the disk, or
// move there, only while it is held alone. It favours the latter, which is brief.
class MoveLock {
 public:
  void lock() { pthread_rwlock_wrlock(&lock_); }
  void unlock() { pthread_rwlock_unlock(&lock_); }
  void lock_shared() { pthread_rwlock_rdlock(&lock_); }
  void unlock_shared() { pthread_rwlock_unlock(&lock_); }

 private:
  pthread_rwlock_t lock_ = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
};

// What the cold rows of a table's shards share: their files, and their figures. Thread-safe.
class Tier {
 public:
  void Configure(const Tiering& tiering);
  // Returns whether it was off. It then stays on, for the rows that are on disk.
  bool TurnOn() { return !is_on_.exchange(true); }
  bool is_on() const { return is_on_; }
  uint64_t memory_bytes() const { return memory_bytes_; }

  // The first call makes it. Throws if that fails.
  std::shared_ptr<ExtentFile> FileToWrite();
  // One that a snapshot names.
  std::shared_ptr<ExtentFile> FileNamed(uint64_t id);
  std::vector<std::shared_ptr<ExtentFile>> files() const;
  // Nothing on disk changes from now on.
  void Freeze();

  // Why rows could not go to the disk when they last had to, or else nothing.
  std::string failure() const;
  void set_failure(std::string failure);

  MoveLock moves;
  std::mutex reclaiming;  // for one at a time
  // Of the keys that were pulled, those whose rows were in memory and on disk.
  std::atomic<uint64_t> hits{0}, misses{0};
  std::atomic<uint64_t> reads{0}, written_bytes{0};

 private:
  mutable std::mutex mutex_;
  Tiering tiering_;
  std::vector<std::shared_ptr<ExtentFile>> files_;
  std::string failure_;
  bool is_frozen_ = false;
  std::atomic<bool> is_on_{false};
  std::atomic<uint64_t> memory_bytes_{Tiering::kOff};
};

}  // namespace tf_ps

#endif  // CC_TABLE_TIERING_TIER_H_
