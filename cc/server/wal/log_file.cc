#include "cc/server/wal/log_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <system_error>
#include <utility>

#include "cc/base/crc32c.h"
#include "cc/base/meters.h"

namespace tf_ps {
namespace {

constexpr std::string_view kMagic = "TFP2";
constexpr size_t kHeaderBytes = kMagic.size() + 5 * 8;
constexpr size_t kReservedAtOnce = 16 << 20;

[[noreturn]] void FailWith(int error) { throw std::system_error(error, std::generic_category()); }

struct UnderWay {
  explicit UnderWay(std::atomic<int64_t>& since) : since(since) { since = Nanoseconds(); }
  ~UnderWay() { since = 0; }
  std::atomic<int64_t>& since;
};

void Put(std::string& out, uint64_t number) { out.append(reinterpret_cast<char*>(&number), 8); }

// Returns errno, or 0. The file keeps its length, which marks its end.
int Allocate(int descriptor, size_t offset, size_t bytes) {
  while (fallocate(descriptor, FALLOC_FL_KEEP_SIZE, offset, bytes) != 0) {
    if (errno == EINTR) continue;
    if (errno != EOPNOTSUPP) return errno;
    struct statvfs disk;
    if (fstatvfs(descriptor, &disk) != 0) return errno;
    return disk.f_bavail * disk.f_frsize < 2 * bytes ? ENOSPC : 0;
  }
  return 0;
}

// The frames get the positions from `position` on.
void WriteFrames(int descriptor, uint64_t position, const std::vector<Parts>& frames,
                 uint64_t safe) {
  std::vector<std::string> heads;
  heads.reserve(frames.size());
  std::vector<iovec> pieces;
  auto add = [&](std::string_view bytes) {
    if (!bytes.empty()) pieces.push_back({const_cast<char*>(bytes.data()), bytes.size()});
  };
  for (const Parts& parts : frames) {
    add(heads.emplace_back(FrameHead(parts, position++, safe)));
    for (const std::string_view part : parts) add(part);
  }
  for (size_t next = 0; next < pieces.size();) {
    ssize_t written =
        writev(descriptor, &pieces[next], std::min<size_t>(pieces.size() - next, IOV_MAX));
    if (written < 0 && errno != EINTR) FailWith(errno);
    while (written > 0) {
      iovec& piece = pieces[next];
      const size_t taken = std::min<size_t>(written, piece.iov_len);
      piece = {static_cast<char*>(piece.iov_base) + taken, piece.iov_len - taken};
      written -= taken;
      next += piece.iov_len == 0;
    }
  }
}

}  // namespace

size_t FrameBytes(const Parts& parts) {
  size_t bytes = kHeaderBytes + 8;
  for (const std::string_view part : parts) bytes += 8 + part.size();
  return bytes;
}

std::string FrameHead(const Parts& parts, uint64_t position, uint64_t safe) {
  std::string lengths, head(kMagic);
  Put(lengths, parts.size());
  for (const std::string_view part : parts) Put(lengths, part.size());
  uint32_t checksum = Crc32c(lengths);
  for (const std::string_view part : parts) checksum = Crc32c(part, checksum);
  for (const uint64_t field :
       {position, safe, FrameBytes(parts) - kHeaderBytes, uint64_t{checksum}}) {
    Put(head, field);
  }
  Put(head, Crc32c(head));
  return head + lengths;
}

LogFile::Closed LogFile::SwitchTo(int descriptor, uint64_t position) {
  std::lock_guard lock(syncing_);
  const Closed old{std::exchange(descriptor_, descriptor), end_};
  end_ = reserved_ = descriptor < 0 ? 0 : lseek(descriptor, 0, SEEK_END);
  position_ = position;
  return old;
}

void LogFile::Reserve(size_t bytes) {
  if (descriptor_ < 0) return;
  if (rlimit limit; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < end_ + bytes) {
    FailWith(EFBIG);
  }
  if (end_ + bytes <= reserved_) return;
  const UnderWay call(writing_since_);
  int failure = 0;
  for (const size_t wanted : {bytes + kReservedAtOnce, bytes}) {
    if ((failure = Allocate(descriptor_, end_, wanted)) == 0)
      return void(reserved_ = end_ + wanted);
    // A failed attempt keeps the blocks that it got.
    if (ftruncate(descriptor_, reserved_ = end_) != 0) break;
  }
  FailWith(failure);
}

void LogFile::Append(const std::vector<Parts>& frames) {
  if (descriptor_ >= 0) {
    const UnderWay call(writing_since_);
    WriteFrames(descriptor_, position_ + 1, frames, synchronous_ ? synced_ : position_);
  }
  for (const Parts& parts : frames) end_ += FrameBytes(parts);
  position_ += frames.size();
}

double LogFile::seconds_in_write() const {
  int64_t longest = 0;
  for (const int64_t since : {writing_since_.load(), syncing_since_.load()}) {
    if (since) longest = std::max(longest, Nanoseconds() - since);
  }
  return 1e-9 * longest;
}

void LogFile::Sync(uint64_t position) {
  std::lock_guard lock(syncing_);
  if (position <= synced_ || descriptor_ < 0) return;
  const uint64_t written = position_;
  const UnderWay call(syncing_since_);
  // The kernel reports a failure once, and the next caller must not take its change for safe.
  if (fdatasync(descriptor_) != 0) sync_failure_ = errno;
  if (sync_failure_) FailWith(sync_failure_);
  synced_ = written;
  ++flushes_;
}

}  // namespace tf_ps
