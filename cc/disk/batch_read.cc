#include "cc/disk/batch_read.h"

#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <mutex>
#include <tuple>

namespace tf_ps {
namespace {

constexpr size_t kBlock = 4096, kLargestRequest = 256 << 10, kBufferBytes = 4 << 20;
constexpr long kDepth = 256, kReapedAtOnce = 32;

struct Request {
  const Span *first, *end;
  uint64_t offset;
  size_t size;
  char* buffer;

  void Deliver(int64_t received) const {
    for (const Span* span = first; span != end; ++span) {
      const int64_t at = span->offset - offset;
      at + int64_t(span->size) <= received ? std::memcpy(span->out, buffer + at, span->size)
                                           : std::memset(span->out, 0, span->size);
    }
  }
};

// Making and ending a context each take milliseconds, so readers are kept and shared.
class Reader {
 public:
  static std::shared_ptr<Reader> Borrow() {
    static auto* mutex = new std::mutex;
    static auto* idle = new std::vector<Reader*>;
    std::lock_guard lock(*mutex);
    if (!idle->empty() && idle->back()->process_ != getpid()) idle->clear();
    Reader* reader = idle->empty() ? new Reader : idle->back();
    if (!idle->empty()) idle->pop_back();
    return {reader, [](Reader* returned) {
              std::lock_guard returning(*mutex);
              idle->push_back(returned);
            }};
  }

  char* buffer() const { return buffer_->bytes; }

  void Run(const std::vector<Request>& requests) {
    std::vector<iocb> blocks(requests.size());
    std::vector<iocb*> pointers;
    for (size_t i = 0; i < requests.size(); ++i) {
      iocb& block = *pointers.emplace_back(&blocks[i]);
      block.aio_data = i;
      block.aio_lio_opcode = IOCB_CMD_PREAD;
      block.aio_fildes = requests[i].first->descriptor;
      block.aio_buf = reinterpret_cast<uintptr_t>(requests[i].buffer);
      block.aio_nbytes = requests[i].size;
      block.aio_offset = requests[i].offset;
    }
    for (long next = 0, under_way = 0, count = requests.size(); next < count || under_way;) {
      if (const long wanted = std::min(count - next, kDepth - under_way)) {
        const long taken = syscall(SYS_io_submit, context_, wanted, &pointers[next]);
        taken > 0 ? void((next += taken, under_way += taken)) : ReadAlone(requests[next++]);
      }
      if (under_way == 0) continue;
      io_event events[kDepth];
      const long least = next < count ? std::min(under_way, kReapedAtOnce) : under_way;
      const long ended = syscall(SYS_io_getevents, context_, least, kDepth, events, nullptr);
      for (long i = 0; i < ended; ++i, --under_way) requests[events[i].data].Deliver(events[i].res);
    }
  }

 private:
  struct alignas(kBlock) Aligned {
    char bytes[kBufferBytes];
  };

  // Without a context, as when the machine has used them all up, each request is made alone.
  Reader() { syscall(SYS_io_setup, kDepth, &context_); }

  static void ReadAlone(const Request& request) {
    request.Deliver(pread(request.first->descriptor, request.buffer, request.size, request.offset));
  }

  const pid_t process_ = getpid();
  const std::unique_ptr<Aligned> buffer_{new Aligned};
  aio_context_t context_ = 0;
};

uint64_t EndOf(const Span& span) {
  return (span.offset + span.size + kBlock - 1) / kBlock * kBlock;
}

}  // namespace

size_t ReadAll(std::vector<Span> spans) {
  if (spans.empty()) return 0;
  auto is_before = [](const Span& a, const Span& b) {
    return std::tie(a.descriptor, a.offset) < std::tie(b.descriptor, b.offset);
  };
  if (!std::is_sorted(spans.begin(), spans.end(), is_before)) {
    std::sort(spans.begin(), spans.end(), is_before);
  }
  const std::shared_ptr<Reader> reader = Reader::Borrow();
  std::vector<Request> requests;
  size_t made = 0, used = 0;
  for (const Span *span = spans.data(), *end = span + spans.size(); span != end; ++made) {
    const Span* const first = span;
    const uint64_t offset = first->offset / kBlock * kBlock;
    uint64_t reach = EndOf(*span++);
    for (; span != end && span->descriptor == first->descriptor; ++span) {
      if (span->offset > reach + kBlock || EndOf(*span) - offset > kLargestRequest) break;
      reach = std::max(reach, EndOf(*span));
    }
    if (used + (reach - offset) > kBufferBytes) reader->Run(requests), requests.clear(), used = 0;
    requests.push_back({first, span, offset, reach - offset, reader->buffer() + used});
    used += reach - offset;
  }
  reader->Run(requests);
  return made;
}

}  // namespace tf_ps
