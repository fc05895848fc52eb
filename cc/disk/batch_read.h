#ifndef CC_DISK_BATCH_READ_H_
#define CC_DISK_BATCH_READ_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tf_ps {

struct Span {
  int descriptor;  // it may be open for direct reads
  uint64_t offset;
  size_t size;
  char* out;
};

// Reads them with many requests under way at once, and neighbours in one. What cannot be read is
// filled with zeros. Returns the number of requests.
//
// It uses the kernel's own AIO, since containers commonly forbid io_uring.
size_t ReadAll(std::vector<Span> spans);

}  // namespace tf_ps

#endif  // CC_DISK_BATCH_READ_H_
