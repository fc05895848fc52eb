// The frames of a data connection, as protos/tf_ps.proto describes them, on a socket that never
// blocks.
#ifndef CC_NET_FRAMES_H_
#define CC_NET_FRAMES_H_

#include <cstddef>
#include <cstdint>

namespace tf_ps {

struct FrameHeader {
  enum Kind : uint32_t { kPull = 1, kPush, kAnswer, kDeclined, kBundle };
  uint64_t id;
  uint32_t kind;
  uint32_t size;
};
static_assert(sizeof(FrameHeader) == 16);

constexpr size_t kLargestFrame = 65 << 20;

// Each call takes what has arrived, and says whether its part of the frame is whole. Both throw
// kUnavailable once the connection has ended or makes no sense.
class FrameReader {
 public:
  bool ReadHeader(int socket);
  // `body` has room for header().size bytes, and is the same until this returns true.
  bool ReadBody(int socket, char* body);
  const FrameHeader& header() const { return header_; }

 private:
  FrameHeader header_{};
  size_t header_bytes_ = 0, body_bytes_ = 0;
};

// Sends as much of `bytes` after the first `sent` as there is room for, and says if that was all.
bool SendRest(int socket, const char* bytes, size_t size, size_t& sent);

}  // namespace tf_ps

#endif  // CC_NET_FRAMES_H_
