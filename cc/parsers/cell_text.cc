#include "cc/parsers/cell_text.h"

#include <algorithm>

#include "cc/parsers/fingerprint.h"

namespace tf_ps::parsers {
namespace {

constexpr std::string_view kNoBreakSpace = "\xC2\xA0";

bool IsSpace(char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }
bool MayBeSpace(signed char c) { return c <= ' '; }  // negative beyond ASCII
bool IsDecimalMark(char c) { return c == '.' || c == ','; }

bool AllDigits(std::string_view text) {
  return !text.empty() &&
         std::all_of(text.begin(), text.end(), [](char c) { return c >= '0' && c <= '9'; });
}

std::string_view Trim(std::string_view text) {
  while (!text.empty()) {
    if (IsSpace(text.front())) {
      text.remove_prefix(1);
    } else if (IsSpace(text.back())) {
      text.remove_suffix(1);
    } else if (text.front() == kNoBreakSpace[0] && text.substr(0, 2) == kNoBreakSpace) {
      text.remove_prefix(2);
    } else if (text.back() == kNoBreakSpace[1] && text.size() >= 2 &&
               text.substr(text.size() - 2) == kNoBreakSpace) {
      text.remove_suffix(2);
    } else {
      break;
    }
  }
  return text;
}

std::string_view WithoutZeroFraction(std::string_view text) {
  const size_t mark = text.find_last_not_of('0');
  if (mark == text.npos || !IsDecimalMark(text[mark]) || text.size() - mark - 1 == 3) return text;
  const size_t sign = text[0] == '-';
  return AllDigits(text.substr(sign, mark - sign)) ? text.substr(0, mark) : text;
}

bool IsRoundedNumber(std::string_view cell) {
  const size_t size = cell.size();
  if (size < 7 || cell[size - 3] != '+' || (cell[size - 4] | 0x20) != 'e') return false;
  return AllDigits(cell.substr(0, 1)) && IsDecimalMark(cell[1]) &&
         AllDigits(cell.substr(2, size - 6)) && AllDigits(cell.substr(size - 2));
}

}  // namespace

std::string_view CleanCell(std::string_view cell) {
  if (cell.empty()) return cell;
  if (MayBeSpace(cell.front()) || MayBeSpace(cell.back())) cell = Trim(cell);
  if (cell.size() < 3) return cell;
  if (cell == "True" || cell == "TRUE") return "true";
  if (cell == "False" || cell == "FALSE") return "false";
  return cell.back() == '0' ? WithoutZeroFraction(cell) : cell;
}

bool CellKey(std::string_view cell, uint64_t salt, uint64_t& key) {
  cell = CleanCell(cell);
  key = cell.empty() ? 0 : Fingerprint(cell) ^ salt;
  return !IsRoundedNumber(cell);
}

}  // namespace tf_ps::parsers
