// Gives a category one spelling, whichever program saved the file.
#ifndef CC_SLOTS_CELL_TEXT_H_
#define CC_SLOTS_CELL_TEXT_H_

#include <cstdint>
#include <string_view>
#include <vector>

namespace tf_ps::slots {

// Drops the space around `cell` and the zeros of "7.0" or "7,00", and writes True and FALSE in
// lower case. "7.000" stays, since it may be seven thousand.
//
// Stored keys depend on this function, and tf_ps/data/raw_inputs.py repeats it in stock ops.
std::string_view CleanCell(std::string_view cell);

// Whether `cell` looks like 1.23457E+17: a long id after a trip through a float.
bool IsRoundedNumber(std::string_view cell);

// Writes the key of tf_ps/ops/feature_keys.py for each of `count` cleaned cells; cell i lies
// between offsets[i] and offsets[i + 1] in `text`. Returns the cells that are rounded numbers.
std::vector<int32_t> CellKeys(std::string_view text, const int32_t* offsets, size_t count,
                              uint64_t salt, uint64_t* keys);

}  // namespace tf_ps::slots

#endif  // CC_SLOTS_CELL_TEXT_H_
