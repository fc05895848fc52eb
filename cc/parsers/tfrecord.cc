#include "cc/parsers/tfrecord.h"

#include <array>

#include "cc/base/error.h"
#include "cc/base/simd.h"
#include "cc/parsers/words.h"

namespace tf_ps::slots {
namespace {

constexpr size_t kLengthBytes = 8, kChecksumBytes = 4, kHeadBytes = kLengthBytes + kChecksumBytes;

constexpr auto kCrcOfByte = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
    table[byte] = crc;
  }
  return table;
}();

#ifdef __x86_64__
// Takes the whole words from the front of `bytes`.
__attribute__((target("sse4.2"))) uint32_t AddWords(uint64_t crc, std::string_view& bytes) {
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    crc = __builtin_ia32_crc32di(crc, Load(bytes.data()));
  }
  return crc;
}
#endif

// Whether the four bytes after `bytes` are their checksum, masked as the format demands.
bool MatchesChecksum(std::string_view bytes) {
  const uint32_t crc = Crc32c(bytes);
  return (crc >> 15 | crc << 17) + 0xA282EAD8 == Load<uint32_t>(bytes.data() + bytes.size());
}

}  // namespace

uint32_t Crc32c(std::string_view bytes) {
  uint32_t crc = ~0u;
#ifdef __x86_64__
  if (UsesAvx2()) crc = AddWords(crc, bytes);
#endif
  for (unsigned char byte : bytes) crc = crc >> 8 ^ kCrcOfByte[(crc ^ byte) & 0xFF];
  return ~crc;
}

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

}  // namespace tf_ps::slots
