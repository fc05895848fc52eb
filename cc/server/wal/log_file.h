// The checksummed frames of journals and snapshots. tf_ps/server/wal/frames.py has their layout,
// and reads them.
#ifndef CC_SERVER_WAL_LOG_FILE_H_
#define CC_SERVER_WAL_LOG_FILE_H_

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace tf_ps {

using Parts = std::vector<std::string_view>;  // of one frame

size_t FrameBytes(const Parts& parts);

// All of a frame that comes before its parts. The frames up to position `safe` must be whole.
std::string FrameHead(const Parts& parts, uint64_t position, uint64_t safe);

// The file that a journal is appended to. Callers hold the write lock, except at Sync. Failures
// throw std::system_error.
class LogFile {
 public:
  struct Closed {
    int descriptor;  // for the caller to cut to `size`, which frees what was reserved, and close
    size_t size;
  };

  explicit LogFile(bool synchronous) : synchronous_(synchronous) {}

  // Later frames go to the end of this file, after `position`. With -1 they are only counted.
  Closed SwitchTo(int descriptor, uint64_t position);

  // Throws unless the disk has room for `bytes` more.
  void Reserve(size_t bytes);
  void Append(const std::vector<Parts>& frames);
  // Those who wait here together share one flush of the disk.
  void Sync(uint64_t position);

  uint64_t position() const { return position_; }
  uint64_t flushes() const { return flushes_; }
  // For how long a call that is under way has been waiting for the disk.
  double seconds_in_write() const;

 private:
  const bool synchronous_;
  std::mutex syncing_;
  int descriptor_ = -1, sync_failure_ = 0;
  size_t end_ = 0, reserved_ = 0;
  std::atomic<uint64_t> position_{0}, synced_{0}, flushes_{0};
  std::atomic<int64_t> writing_since_{0}, syncing_since_{0};
};

}  // namespace tf_ps

#endif  // CC_SERVER_WAL_LOG_FILE_H_
