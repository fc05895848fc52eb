// Turns rows of CSV or TSV without quotes or faults straight into keys and numbers.
//
// This is a short cut: pyarrow reads every other block, and must give the same result for these.
#ifndef CC_PARSERS_PLAIN_ROWS_H_
#define CC_PARSERS_PLAIN_ROWS_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace tf_ps::parsers {

// The positions in a row of the columns to read.
struct RowFormat {
  char delimiter;
  size_t width;
  bool decimal_points;  // whether "1.234" is known to be a fraction
  std::vector<int32_t> slots, numbers, texts;
  std::vector<uint64_t> salts;  // one for each slot
};

struct Rows {
  std::vector<uint64_t> keys;       // [row, slot]
  std::vector<float> numbers;       // [row, number], NaN if empty
  std::vector<int32_t> text_spans;  // [row, text, begin and end]
};

// Nothing if any row is blank, has another width, or has a cell that needs a closer look.
std::optional<Rows> ParsePlainRows(std::string_view text, const RowFormat& format);

}  // namespace tf_ps::parsers

#endif  // CC_PARSERS_PLAIN_ROWS_H_
