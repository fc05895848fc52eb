#include "cc/parsers/plain_rows.h"

#include <algorithm>
#include <limits>

#include "cc/base/error.h"
#include "cc/parsers/cell_text.h"
#include "cc/parsers/numbers.h"
#include "cc/parsers/words.h"

namespace tf_ps::parsers {
namespace {

// Bit i tells whether byte i of `text`, which has up to 64, is `wanted` (and that is not NUL).
uint64_t Matches(std::string_view text, char wanted) {
  constexpr uint64_t kLow = EveryByte(0x7F), kGatherTopBits = 0x0002040810204081;
  uint64_t found = 0;
  for (size_t at = 0; at < text.size(); at += 8) {
    const uint64_t word = LoadStart({text.data() + at, text.size() - at}) ^ EveryByte(wanted);
    const uint64_t zeros = ~(((word & kLow) + kLow) | word | kLow);
    found |= (zeros * kGatherTopBits >> 56) << at;
  }
  return found;
}

// Sets `starts[i]` to where cell i begins, and `starts[width]` to one beyond the line's end.
bool FindCells(std::string_view line, char delimiter, std::vector<int32_t>& starts, size_t width) {
  starts.resize(std::max(starts.size(), line.size() + 2));
  int32_t* next = starts.data() + 1;
  for (size_t at = 0; at < line.size(); at += 64) {
    for (uint64_t found = Matches(line.substr(at, 64), delimiter); found; found &= found - 1) {
      *next++ = at + __builtin_ctzll(found) + 1;
    }
  }
  *next = line.size() + 1;
  return static_cast<size_t>(next - starts.data()) == width;
}

bool PlainNumber(std::string_view cell, bool decimal_points, float& number) {
  if (cell.empty()) {
    number = std::numeric_limits<float>::quiet_NaN();
    return true;
  }
  if (uint64_t whole; ParseUnsigned(cell, whole)) {
    number = whole;
    return true;
  }
  if (!decimal_points && cell.find('.') != cell.npos) return false;
  return ParseFloat(cell, number) && !std::isnan(number);
}

}  // namespace

std::optional<Rows> ParsePlainRows(std::string_view text, const RowFormat& format) {
  Require(text.size() < INT32_MAX, "rows must come in pieces below 2 GiB");
  Require(format.delimiter != 0, "the delimiter cannot be NUL");
  Require(format.salts.size() == format.slots.size(), "each slot needs one salt");
  for (const auto* positions : {&format.slots, &format.numbers, &format.texts}) {
    for (size_t position : *positions)
      Require(position < format.width, "a column is beyond the row");
  }
  Rows rows;
  std::vector<int32_t> starts;
  for (size_t begin = 0, end; begin < text.size(); begin = end + 1) {
    end = std::min(text.find('\n', begin), text.size());
    const std::string_view line = text.substr(begin, end - begin);
    if (!FindCells(line, format.delimiter, starts, format.width)) return std::nullopt;
    auto cell = [&](int32_t i) {
      return std::string_view(line.data() + starts[i], starts[i + 1] - 1 - starts[i]);
    };

    bool blank = true;
    for (size_t slot = 0; slot < format.slots.size(); ++slot) {
      uint64_t& key = rows.keys.emplace_back();
      if (!CellKey(cell(format.slots[slot]), format.salts[slot], key)) return std::nullopt;
      blank &= key == 0;
    }
    for (int32_t position : format.numbers) {
      float& number = rows.numbers.emplace_back();
      if (!PlainNumber(cell(position), format.decimal_points, number)) return std::nullopt;
    }
    for (int32_t position : format.texts) {
      rows.text_spans.push_back(begin + starts[position]);
      rows.text_spans.push_back(begin + starts[position + 1] - 1);
    }
    auto shows = [&](char c) { return c != format.delimiter && c > ' ' && c <= '~'; };
    if (blank && std::none_of(line.begin(), line.end(), shows)) return std::nullopt;
  }
  return rows;
}

}  // namespace tf_ps::parsers
