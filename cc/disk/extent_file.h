#ifndef CC_DISK_EXTENT_FILE_H_
#define CC_DISK_EXTENT_FILE_H_

#include <sys/types.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "cc/disk/extents.h"

namespace tf_ps {

// A file of extents, each of which is written once and freed as a whole. Its pages do not stay in
// the kernel's cache. Thread-safe.
//
// A durable one outlasts this object, until RemoveUnused. A scratch file goes with it, or after a
// kill when the next one is made in its directory.
class ExtentFile {
 public:
  static std::shared_ptr<ExtentFile> Create(const std::string& directory, bool is_durable);
  // A durable one. Nothing in it is written over before EndClaims.
  static std::shared_ptr<ExtentFile> Open(const std::string& directory, uint64_t id);
  // Of this kind, the files that no process has open.
  static void RemoveUnused(const std::string& directory, bool is_durable);
  ~ExtentFile();

  // Returns the offset. Throws if the disk is full.
  uint64_t Write(std::string_view bytes);
  // It takes effect at the next Tidy.
  void Free(uint64_t offset, uint64_t size);

  // After Open: what has not been claimed by EndClaims is free.
  void Claim(uint64_t offset, uint64_t size);
  void EndClaims();

  // Gives the kernel its pages back, and the file system the free space if that is much. With
  // `erase`, nothing is left of what has been freed, or it throws.
  void Tidy(bool erase);
  void Sync();
  // Nothing in the file changes from now on.
  void Freeze();

  uint64_t id() const { return id_; }
  const std::string& path() const { return path_; }
  std::string directory() const { return path_.substr(0, path_.rfind('/')); }
  uint64_t disk_bytes() const;
  // For direct reads. Throws in a forked child, whose parent goes on changing the file.
  int reader() const;

 private:
  ExtentFile(std::string path, uint64_t id, int descriptor, bool is_durable);
  void Take(uint64_t offset, uint64_t size);
  void AddHole(uint64_t offset, uint64_t size);
  // Returns whether more is left.
  bool PunchPiece();

  const std::string path_;
  const uint64_t id_;
  const bool is_durable_;
  const pid_t process_;
  const int writer_, reader_;

  std::mutex mutex_;
  Extents holes_, unpunched_;  // the latter are the holes that still take room
  std::map<uint64_t, uint64_t> claimed_;
  uint64_t end_ = 0, unclaimed_end_ = 0;
  bool is_frozen_ = false;
  std::atomic<bool> has_pages_{false};
  std::atomic<int> punch_error_{0};

  std::mutex freed_mutex_;  // its own, so that Free never waits for the disk
  std::vector<std::pair<uint64_t, uint64_t>> freed_;
};

}  // namespace tf_ps

#endif  // CC_DISK_EXTENT_FILE_H_
