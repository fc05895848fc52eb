// The numbers of slot files. Each function takes a whole token, or nothing.
#ifndef CC_SLOTS_NUMBERS_H_
#define CC_SLOTS_NUMBERS_H_

#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

namespace tf_ps::slots {

inline std::optional<uint64_t> ParseUnsigned(std::string_view token) {
  constexpr size_t kDigitsThatAlwaysFit = 19;
  if (token.empty()) return std::nullopt;
  uint64_t value = 0;
  for (size_t i = 0; i < token.size(); ++i) {
    const unsigned digit = static_cast<unsigned char>(token[i]) - unsigned{'0'};
    if (digit > 9) return std::nullopt;
    if (i >= kDigitsThatAlwaysFit && value > (UINT64_MAX - digit) / 10) return std::nullopt;
    value = value * 10 + digit;
  }
  return value;
}

// A negative id is a key that was printed as an int64, and has that int64's bits.
inline std::optional<uint64_t> ParseId(std::string_view token) {
  if (token.empty() || token[0] != '-') return ParseUnsigned(token);
  const auto magnitude = ParseUnsigned(token.substr(1));
  if (!magnitude || *magnitude > uint64_t{1} << 63) return std::nullopt;
  return -*magnitude;
}

// "nan" is a missing value. Infinities, and numbers too large for a float, are refused.
inline std::optional<float> ParseFloat(std::string_view token) {
  if (token.size() > 1 && token[0] == '+' && token[1] != '-') token.remove_prefix(1);
  if (token.empty()) return std::nullopt;
  float value = 0;
  bool parsed = false;
#ifdef __cpp_lib_to_chars
  const auto [end, error] = std::from_chars(token.data(), token.data() + token.size(), value);
  if (end != token.data() + token.size()) return std::nullopt;
  parsed = error == std::errc();
#endif
  // Older standard libraries have no from_chars for floats, and it refuses what rounds to zero.
  if (!parsed) {
    const std::string terminated(token);
    char* stop = nullptr;
    value = std::strtof(terminated.c_str(), &stop);
    if (stop != terminated.c_str() + terminated.size()) return std::nullopt;
  }
  if (std::isinf(value)) return std::nullopt;
  return value;
}

}  // namespace tf_ps::slots

#endif  // CC_SLOTS_NUMBERS_H_
