// Gives a category one spelling, whichever program saved the file.
#ifndef CC_PARSERS_CELL_TEXT_H_
#define CC_PARSERS_CELL_TEXT_H_

#include <cstdint>
#include <string_view>

namespace tf_ps::parsers {

// Drops the space around `cell` and the zeros of "7.0" or "7,00", and writes True and FALSE in
// lower case. "7.000" stays, since it may be seven thousand.
//
// Stored keys depend on this function, and tf_ps/data/raw_inputs.py repeats it in stock ops.
std::string_view CleanCell(std::string_view cell);

// Sets `key` as tf_ps/ops/stock/feature_keys.py would for the cleaned cell. False if that looks
// like 1.23457E+17: a long id after a trip through a float.
bool CellKey(std::string_view cell, uint64_t salt, uint64_t& key);

}  // namespace tf_ps::parsers

#endif  // CC_PARSERS_CELL_TEXT_H_
