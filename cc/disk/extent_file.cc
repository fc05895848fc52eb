#include "cc/disk/extent_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <filesystem>
#include <random>
#include <thread>
#include <utility>

#include "cc/base/error.h"

namespace tf_ps {
namespace {

constexpr uint64_t kBlock = 4096, kPieceBytes = 16 << 20, kLeastCostBytes = 1 << 20;

std::string PrefixOf(bool is_durable) { return is_durable ? "rows-" : "tf_ps-rows-"; }

std::string PathOf(const std::string& directory, bool is_durable, uint64_t id) {
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, id);
  return directory + "/" + PrefixOf(is_durable) + digits;
}

[[noreturn]] void FailAt(const char* action, const std::string& path, int error) {
  Fail(Code::kFailedPrecondition, "cannot ", action, " ", path, ": ", std::strerror(error));
}

struct stat StatusOf(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return status;
}

// Some file systems that are in memory anyway have no direct reads.
int OpenToRead(const std::string& path) {
  const int direct = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
  return direct >= 0 ? direct : open(path.c_str(), O_RDONLY | O_CLOEXEC);
}

// Tables in a script's globals are never destroyed.
class ScratchFiles {
 public:
  static ScratchFiles& All() {
    static ScratchFiles* all = (std::atexit([] { All().Unlink(); }), new ScratchFiles);
    return *all;
  }
  void Add(const std::string& path) {
    std::lock_guard lock(mutex_);
    owners_[path] = getpid();
  }
  // That one, or all.
  void Unlink(const std::string& path = "") {
    std::lock_guard lock(mutex_);
    for (const auto& [each, owner] : owners_) {
      if ((path.empty() || each == path) && owner == getpid()) unlink(each.c_str());
    }
    owners_.erase(path);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, pid_t> owners_;
};

}  // namespace

std::shared_ptr<ExtentFile> ExtentFile::Create(const std::string& directory, bool is_durable) {
  std::error_code ignored;  // `open` says what is wrong
  std::filesystem::create_directories(directory, ignored);
  if (!is_durable) RemoveUnused(directory, false);
  for (std::random_device random;;) {
    const uint64_t id = uint64_t{random()} << 32 | random();
    const std::string path = PathOf(directory, is_durable, id);
    const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0) FailAt("create", path, errno);
    const std::shared_ptr<ExtentFile> file(new ExtentFile(path, id, descriptor, is_durable));
    if (StatusOf(descriptor).st_nlink == 0) continue;  // removed before it was locked
    if (file->reader_ < 0) FailAt("read", path, EMFILE);
    return file;
  }
}

std::shared_ptr<ExtentFile> ExtentFile::Open(const std::string& directory, uint64_t id) {
  const std::string path = PathOf(directory, true, id);
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) FailAt("open", path, errno);
  const std::shared_ptr<ExtentFile> file(new ExtentFile(path, id, descriptor, true));
  if (file->reader_ < 0) FailAt("read", path, EMFILE);
  file->end_ = file->unclaimed_end_ = StatusOf(descriptor).st_size;
  return file;
}

void ExtentFile::RemoveUnused(const std::string& directory, bool is_durable) {
  const std::string prefix = PrefixOf(is_durable);
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(directory, ignored)) {
    const std::string name = entry.path().filename();
    if (name.size() != prefix.size() + 16 || name.rfind(prefix, 0) != 0) continue;
    const int descriptor = open(entry.path().c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor < 0) continue;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) unlink(entry.path().c_str());
    close(descriptor);
  }
}

ExtentFile::ExtentFile(std::string path, uint64_t id, int descriptor, bool is_durable)
    : path_(std::move(path)),
      id_(id),
      is_durable_(is_durable),
      process_(getpid()),
      writer_(descriptor),
      reader_(OpenToRead(path_)) {
  flock(writer_, LOCK_SH);
  if (!is_durable) ScratchFiles::All().Add(path_);
}

ExtentFile::~ExtentFile() {
  if (!is_durable_) ScratchFiles::All().Unlink(path_);
  close(reader_), close(writer_);
}

int ExtentFile::reader() const {
  if (process_ == getpid()) return reader_;
  Fail(Code::kFailedPrecondition,
       "this table had rows on disk before the process forked, and they are the parent's. Start "
       "the child with multiprocessing's \"spawn\" method.");
}

uint64_t ExtentFile::disk_bytes() const { return StatusOf(writer_).st_blocks * 512; }

uint64_t ExtentFile::Write(std::string_view bytes) {
  reader();
  std::lock_guard lock(mutex_);
  if (is_frozen_) FailAt("write", path_, EROFS);
  const auto hole = std::find_if(holes_.ends().begin(), holes_.ends().end(), [&](const auto& each) {
    return each.second - each.first >= bytes.size();
  });
  const uint64_t offset = hole == holes_.ends().end() ? end_ : hole->first;
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t written = pwrite(writer_, &bytes[done], bytes.size() - done, offset + done);
    if (const int error = errno; written < 0 && error != EINTR) {
      Take(offset, done);
      Free(offset, done);  // so that what got there is erased like any dead row
      FailAt("write", path_, error);
    }
    done += std::max<ssize_t>(written, 0);
  }
  Take(offset, bytes.size());
  return offset;
}

void ExtentFile::Take(uint64_t offset, uint64_t size) {
  if (size == 0) return;
  end_ = std::max(end_, offset + size);
  holes_.Remove(offset, offset + size);
  unpunched_.Remove(offset, offset + size);
  has_pages_ = true;
}

void ExtentFile::Free(uint64_t offset, uint64_t size) {
  std::lock_guard lock(freed_mutex_);
  if (size) freed_.emplace_back(offset, size);
}

void ExtentFile::Claim(uint64_t offset, uint64_t size) {
  std::lock_guard lock(mutex_);
  if (offset > unclaimed_end_ || size > unclaimed_end_ - offset) {
    Fail(Code::kFailedPrecondition, path_, " is cut short.");
  }
  claimed_[offset] = size;
}

void ExtentFile::EndClaims() {
  std::lock_guard lock(mutex_);
  claimed_[std::exchange(unclaimed_end_, 0)] = 0;
  uint64_t from = 0;
  for (const auto& [offset, size] : std::exchange(claimed_, {})) {
    if (offset > from) AddHole(from, offset - from);
    from = offset + size;
  }
}

void ExtentFile::AddHole(uint64_t offset, uint64_t size) {
  holes_.Add(offset, offset + size);
  unpunched_.Add(offset, offset + size);
}

bool ExtentFile::PunchPiece() {
  std::lock_guard lock(mutex_);
  for (size_t left = kPieceBytes; left && unpunched_.bytes() && !is_frozen_;) {
    const auto [first, end] = *unpunched_.ends().rbegin();
    const uint64_t start = end - std::min(end - first, left);
    unpunched_.Remove(start, end);
    left -= std::min(left, std::max(end - start, kLeastCostBytes));
    // A block is freed only if it is punched whole.
    const auto [hole_start, hole_end] = *std::prev(holes_.ends().upper_bound(start));
    const uint64_t from = std::max(hole_start, start - start % kBlock);
    if (hole_end == end_ && ftruncate(writer_, from) == 0) {
      holes_.Remove(from, end_), unpunched_.Remove(from, end_);
      end_ = from;
    } else {
      const uint64_t to = std::min(hole_end, end + kBlock);
      if (fallocate(writer_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, from, to - from) != 0) {
        punch_error_ = errno;
      }
    }
  }
  return unpunched_.bytes() && !is_frozen_;
}

void ExtentFile::Tidy(bool erase) {
  if (process_ != getpid()) return;
  std::unique_lock lock(mutex_);
  if (is_frozen_) return;
  // Once more all of them, since it is not known which could not be punched.
  if (erase && punch_error_.exchange(0)) unpunched_ = holes_;
  std::unique_lock freed_lock(freed_mutex_);
  const auto freed = std::exchange(freed_, {});
  freed_lock.unlock();
  for (const auto& [offset, size] : freed) AddHole(offset, size);
  // Not each at once, since most are soon filled again.
  const bool punches = erase || unpunched_.bytes() > (end_ - holes_.bytes()) / 4;
  lock.unlock();
  // The file system holds up reads meanwhile, so they get a turn between the pieces.
  while (punches && PunchPiece()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (erase && punch_error_) FailAt("erase rows in", path_, punch_error_);
  if (!has_pages_.exchange(false)) return;
  sync_file_range(writer_, 0, 0, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  posix_fadvise(writer_, 0, 0, POSIX_FADV_DONTNEED);
}

void ExtentFile::Sync() {
  if (fdatasync(writer_) != 0) FailAt("flush", path_, errno);
  const int descriptor = open(directory().c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) FailAt("flush", directory(), errno);
  fsync(descriptor), close(descriptor);
}

void ExtentFile::Freeze() {
  std::lock_guard lock(mutex_);
  is_frozen_ = true;
}

}  // namespace tf_ps
