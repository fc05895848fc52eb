#include "cc/base/crc32c.h"

#include <array>

#include "cc/base/simd.h"

namespace tf_ps {
namespace {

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
constexpr size_t kStripeBytes = 1024;

// What a stripe of zeros makes of each bit of a CRC. A CRC is linear, so that is enough to move
// any.
constexpr auto kBitAfterStripe = [] {
  std::array<uint32_t, 32> moved{};
  for (int bit = 0; bit < 32; ++bit) {
    uint32_t crc = 1u << bit;
    for (size_t i = 0; i < kStripeBytes; ++i) crc = crc >> 8 ^ kCrcOfByte[crc & 0xFF];
    moved[bit] = crc;
  }
  return moved;
}();

uint32_t AfterStripe(uint32_t crc) {
  uint32_t moved = 0;
  for (int bit = 0; bit < 32; ++bit) moved ^= kBitAfterStripe[bit] & -(crc >> bit & 1);
  return moved;
}

__attribute__((target("sse4.2"))) uint64_t AddWord(uint64_t crc, const char* bytes) {
  uint64_t word;
  std::memcpy(&word, bytes, 8);
  return __builtin_ia32_crc32di(crc, word);
}

// Takes the whole words from the front of `bytes`. The instruction takes three cycles and can start
// in each, so three stripes run side by side.
__attribute__((target("avx2"))) uint32_t AddWords(uint64_t crc, std::string_view& bytes) {
  for (; bytes.size() >= 3 * kStripeBytes; bytes.remove_prefix(3 * kStripeBytes)) {
    uint64_t second = 0, third = 0;
    for (const char* at = bytes.data(); at != bytes.data() + kStripeBytes; at += 8) {
      crc = AddWord(crc, at);
      second = AddWord(second, at + kStripeBytes);
      third = AddWord(third, at + 2 * kStripeBytes);
    }
    crc = AfterStripe(AfterStripe(crc) ^ second) ^ third;
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) crc = AddWord(crc, bytes.data());
  return crc;
}
#endif

}  // namespace

uint32_t Crc32c(std::string_view bytes, uint32_t earlier) {
  uint32_t crc = ~earlier;
#ifdef __x86_64__
  if (UsesAvx2()) crc = AddWords(crc, bytes);
#endif
  for (unsigned char byte : bytes) crc = crc >> 8 ^ kCrcOfByte[(crc ^ byte) & 0xFF];
  return ~crc;
}

}  // namespace tf_ps
