// Numbers the words of UTF-8 text, which are what lies between Unicode's white space.
#ifndef CC_WORD2VEC_WORD_INDEX_H_
#define CC_WORD2VEC_WORD_INDEX_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tf_ps::word2vec {

constexpr int32_t kLineEnd = -1;

// Each `text` must end between two words. Encode may run in several threads, but not beside Count.
class WordIndex {
 public:
  // A new word gets the next number.
  void Count(std::string_view text);

  // Writes the numbers of the known words and a kLineEnd for each line break, and returns how many.
  // `out` has room for one for each byte.
  size_t Encode(std::string_view text, int32_t* out) const;

  size_t size() const { return counts_.size(); }
  const std::vector<int64_t>& counts() const { return counts_; }
  std::string_view word(size_t number) const {
    return std::string_view(letters_).substr(starts_[number],
                                             starts_[number + 1] - starts_[number]);
  }

 private:
  // Most words are within eight bytes, and are then compared without leaving their slot.
  struct Slot {
    uint64_t start = 0;
    uint32_t size = 0;
    int32_t number = -1;
  };

  size_t SlotOf(std::string_view word) const;
  void Place(size_t number);

  std::vector<Slot> slots_ = std::vector<Slot>(1024);
  std::string letters_;
  std::vector<size_t> starts_{0};
  std::vector<int64_t> counts_;
};

}  // namespace tf_ps::word2vec

#endif  // CC_WORD2VEC_WORD_INDEX_H_
