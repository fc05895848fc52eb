// The numbers of slot files. Each function takes a whole token, or returns false.
//
// They do not return std::optional: GCC passes one through memory in a way that stalls the
// processor, which cost a third of the parsers' time.
#ifndef CC_PARSERS_NUMBERS_H_
#define CC_PARSERS_NUMBERS_H_

#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "cc/parsers/words.h"

namespace tf_ps::parsers {

// The value of the digits in the lowest `count` bytes of `word`, or UINT64_MAX if one is no digit.
inline uint64_t DigitsOfWord(uint64_t word, size_t count) {
  uint64_t digits = (word ^ EveryByte('0')) << (64 - 8 * count);
  if ((digits | (digits + EveryByte(0x80 - 10))) & EveryByte(0x80)) return UINT64_MAX;
  digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FF;
  digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFF;
  return (digits * 10000 + (digits >> 32)) & 0xFFFFFFFF;
}

// Eight digits at a time: a loop over single digits mispredicts its end at almost every id.
inline bool ParseUnsigned(std::string_view token, uint64_t& value) {
  constexpr uint64_t kWordBase = 100'000'000;
  if (token.empty()) return false;
  const size_t head = (token.size() - 1) % 8 + 1;
  value = DigitsOfWord(LoadStart(token), head);
  if (value >= kWordBase) return false;
  for (size_t at = head; at < token.size(); at += 8) {
    const uint64_t next = DigitsOfWord(Load(token.data() + at), 8);
    if (next >= kWordBase || __builtin_mul_overflow(value, kWordBase, &value) ||
        __builtin_add_overflow(value, next, &value)) {
      return false;
    }
  }
  return true;
}

// A negative id is a key that was printed as an int64, and has that int64's bits.
inline bool ParseId(std::string_view token, uint64_t& id) {
  if (token.empty() || token[0] != '-') return ParseUnsigned(token, id);
  if (!ParseUnsigned(token.substr(1), id) || id > uint64_t{1} << 63) return false;
  id = -id;
  return true;
}

// Up to seven digits and a point. A float holds them and the power of ten exactly, so one division
// rounds correctly.
inline bool ParseShortDecimal(std::string_view token, float& value) {
  static constexpr float kPowers[] = {1e0f, 1e1f, 1e2f, 1e3f, 1e4f, 1e5f, 1e6f, 1e7f};
  if (token.size() > 8) return false;
  uint64_t word = LoadStart(token);
  size_t digits = token.size(), fraction = 0;
  if (const size_t point = FindByte(word, '.'); point < 8) {
    const uint64_t before = (uint64_t{1} << 8 * point) - 1;
    word = (word & before) | (word >> 8 & ~before);
    fraction = --digits - point;
  }
  if (digits == 0 || digits == 8) return false;
  const uint64_t whole = DigitsOfWord(word, digits);
  if (whole == UINT64_MAX) return false;
  value = static_cast<int32_t>(whole) / kPowers[fraction];
  return true;
}

// "nan" is a missing value. Infinities, and numbers too large for a float, are refused.
inline bool ParseFloat(std::string_view token, float& value) {
  if (token.size() > 1 && token[0] == '+' && token[1] != '-') token.remove_prefix(1);
  if (token.empty()) return false;
  if (ParseShortDecimal(token, value)) return true;
  bool parsed = false;
#ifdef __cpp_lib_to_chars
  const auto [end, error] = std::from_chars(token.data(), token.data() + token.size(), value);
  if (end != token.data() + token.size()) return false;
  parsed = error == std::errc();
#endif
  // Older standard libraries have no from_chars for floats, and it refuses what rounds to zero.
  if (!parsed) {
    const std::string terminated(token);
    char* stop = nullptr;
    value = std::strtof(terminated.c_str(), &stop);
    if (stop != terminated.c_str() + terminated.size()) return false;
  }
  return !std::isinf(value);
}

}  // namespace tf_ps::parsers

#endif  // CC_PARSERS_NUMBERS_H_
