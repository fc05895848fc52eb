#include "cc/parsers/tfrecord.h"

#include "cc/base/crc32c.h"
#include "cc/base/error.h"
#include "cc/parsers/words.h"

namespace tf_ps::parsers {
namespace {

constexpr size_t kLengthBytes = 8, kChecksumBytes = 4, kHeadBytes = kLengthBytes + kChecksumBytes;

// Whether the four bytes after `bytes` are their checksum, masked as the format demands.
bool MatchesChecksum(std::string_view bytes) {
  const uint32_t crc = Crc32c(bytes);
  return (crc >> 15 | crc << 17) + 0xA282EAD8 == Load<uint32_t>(bytes.data() + bytes.size());
}

}  // namespace

Frames FindFrames(std::string_view bytes) {
  Require(bytes.size() < INT32_MAX, "records must come in pieces below 2 GiB");
  Frames frames;
  while (bytes.size() - frames.bytes_read >= kHeadBytes) {
    const int64_t length = Load<int64_t>(bytes.data() + frames.bytes_read);
    if (length < 0 || !MatchesChecksum(bytes.substr(frames.bytes_read, kLengthBytes))) {
      frames.next_length = -1;
      break;
    }
    const size_t begin = frames.bytes_read + kHeadBytes;
    if (size_t(length) + kChecksumBytes > bytes.size() - begin) {
      frames.next_length = length;
      break;
    }
    if (!MatchesChecksum(bytes.substr(begin, length))) {
      frames.damaged.push_back(frames.spans.size() / 2);
    }
    frames.spans.push_back(begin);
    frames.spans.push_back(begin + length);
    frames.bytes_read = begin + length + kChecksumBytes;
  }
  return frames;
}

}  // namespace tf_ps::parsers
