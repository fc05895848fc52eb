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
// Takes the whole words from the front of `bytes`.
__attribute__((target("sse4.2"))) uint32_t AddWords(uint64_t crc, std::string_view& bytes) {
  const size_t whole = bytes.size() / 8 * 8;
  for (size_t at = 0; at < whole; at += 8) {
    uint64_t word;
    std::memcpy(&word, bytes.data() + at, 8);
    crc = __builtin_ia32_crc32di(crc, word);
  }
  bytes.remove_prefix(whole);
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
