// A row for prediction, packed:
//
//     word (8)   [show, click (8)]   [wide weight (4)]   [scale (4)]   vector
//
// The word has 56 bits of the key's hash, whose other eight are its shard's number, and the row's
// kind. A narrow row ends before the scale, and a deleted one after the word.
#ifndef CC_SERVING_ROW_FORMAT_H_
#define CC_SERVING_ROW_FORMAT_H_

#include <cstring>

#include "cc/table/update/dense_decay.h"

namespace tf_ps::serving {

enum class Kind : uint8_t { kDeleted, kNarrow, kFull };

inline uint64_t WordOf(const char* row) {
  uint64_t word;
  std::memcpy(&word, row, sizeof word);
  return word;
}
inline uint64_t PlaceOf(const char* row) { return WordOf(row) >> 8; }
inline Kind KindOf(const char* row) { return Kind(WordOf(row) & 0xFF); }

struct RowFormat {
  size_t dim = 1;
  bool wide = false, counts = false, int8 = false;

  size_t width() const { return wide + dim; }
  size_t BytesOf(Kind kind) const {
    if (kind == Kind::kDeleted) return 8;
    return 8 + 4 * scalars() + (kind == Kind::kNarrow ? 0 : int8 ? 4 + dim : 4 * dim);
  }
  size_t BytesOf(const char* row) const { return BytesOf(KindOf(row)); }

  // `values` are show and click if there are counts, the wide weight if any, and the vector. What
  // is zero at their end is not stored.
  size_t value_count() const { return scalars() + dim; }
  Kind KindFor(const float* values) const;
  void Write(uint64_t place, Kind kind, const float* values, char* row) const;
  // As `values`, but with the counts only if asked. A null row reads as zeros.
  void Read(const char* row, bool with_counts, float* out) const;
  void Decay(char* row, const DecayFactors& factors) const;

 private:
  size_t scalars() const { return 2 * counts + wide; }
};

}  // namespace tf_ps::serving

#endif  // CC_SERVING_ROW_FORMAT_H_
