// Reads text several bytes at a time, and never beyond its end.
#ifndef CC_PARSERS_WORDS_H_
#define CC_PARSERS_WORDS_H_

#include <cstdint>
#include <cstring>
#include <string_view>

namespace tf_ps::parsers {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr uint64_t EveryByte(uint8_t byte) { return uint64_t{0x0101010101010101} * byte; }

template <class Word = uint64_t>
uint64_t Load(const char* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

// The first eight bytes of `text`, or all of them followed by zeros.
inline uint64_t LoadStart(std::string_view text) {
  const char* at = text.data();
  const size_t size = text.size();
  if (size >= 8) return Load(at);
  if (size >= 4) return Load<uint32_t>(at) | Load<uint32_t>(at + size - 4) << 8 * (size - 4);
  if (size >= 2) return Load<uint16_t>(at) | Load<uint16_t>(at + size - 2) << 8 * (size - 2);
  return size == 0 ? 0 : Load<uint8_t>(at);
}

// The position of the first `byte` in `word`, or 8.
inline size_t FindByte(uint64_t word, char byte) {
  word ^= EveryByte(byte);
  const uint64_t marks = (word - EveryByte(1)) & ~word & EveryByte(0x80);
  return marks == 0 ? 8 : __builtin_ctzll(marks) / 8;
}

}  // namespace tf_ps::parsers

#endif  // CC_PARSERS_WORDS_H_
