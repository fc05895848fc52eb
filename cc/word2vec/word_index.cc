#include "cc/word2vec/word_index.h"

#include "cc/base/error.h"
#include "cc/base/hash.h"
#include "cc/parsers/words.h"

namespace tf_ps::word2vec {
namespace {

// The bytes of white space that `text` begins with: one of the characters at which Python's
// str.split() splits, or a byte-order mark.
size_t SpaceAtStart(std::string_view text) {
  const uint8_t first = text[0];
  if (first <= ' ') return first >= 0x1C || (first >= '\t' && first <= '\r');
  if (first < 0xC2 || text.size() < 2) return 0;
  const uint8_t second = text[1];
  if (first == 0xC2) return second == 0x85 || second == 0xA0 ? 2 : 0;
  if ((first & 0xF0) != 0xE0 || text.size() < 3) return 0;
  const int code = (first & 0x0F) << 12 | (second & 0x3F) << 6 | (text[2] & 0x3F);
  const bool is_space = code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028 ||
                        code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000 ||
                        code == 0xFEFF;
  return is_space ? 3 : 0;
}

template <class OnWord, class OnLineEnd>
void Tokenise(std::string_view text, OnWord on_word, OnLineEnd on_line_end) {
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t space = SpaceAtStart({text.data() + at, text.size() - at});
    if (space == 0) {
      ++at;
      continue;
    }
    if (at > start) on_word(text.substr(start, at - start));
    if (text[at] == '\n' || text[at] == '\r') on_line_end();
    start = at += space;
  }
  if (start < text.size()) on_word(text.substr(start));
}

}  // namespace

size_t WordIndex::SlotOf(std::string_view wanted) const {
  const uint64_t start = parsers::LoadStart(wanted);
  uint64_t hash = Mix(start);
  for (size_t at = 8; at < wanted.size(); at += 8) {
    hash = Mix(hash ^ parsers::LoadStart(wanted.substr(at)));
  }
  for (;; ++hash) {
    const size_t place = hash & (slots_.size() - 1);
    const Slot& slot = slots_[place];
    if (slot.number < 0) return place;
    if (slot.start != start || slot.size != static_cast<uint32_t>(wanted.size())) continue;
    if (wanted.size() <= 8 || word(slot.number) == wanted) return place;
  }
}

void WordIndex::Place(size_t number) {
  const std::string_view letters = word(number);
  slots_[SlotOf(letters)] = {parsers::LoadStart(letters), static_cast<uint32_t>(letters.size()),
                             static_cast<int32_t>(number)};
}

void WordIndex::Count(std::string_view text) {
  auto count = [&](std::string_view found) {
    if (const int32_t number = slots_[SlotOf(found)].number; number >= 0) {
      ++counts_[number];
      return;
    }
    Require(size() < size_t{1} << 30, "the text has more than 2^30 different words");
    starts_.push_back(letters_.append(found).size());
    counts_.push_back(1);
    if (2 * size() <= slots_.size()) return Place(size() - 1);
    slots_.assign(2 * slots_.size(), {});
    for (size_t number = 0; number < size(); ++number) Place(number);
  };
  Tokenise(text, count, [] {});
}

size_t WordIndex::Encode(std::string_view text, int32_t* out) const {
  size_t written = 0;
  auto encode = [&](std::string_view found) {
    const int32_t number = out[written] = slots_[SlotOf(found)].number;
    written += number >= 0;
  };
  Tokenise(text, encode, [&] { out[written++] = kLineEnd; });
  return written;
}

}  // namespace tf_ps::word2vec
