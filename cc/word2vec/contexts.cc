#include "cc/word2vec/contexts.h"

#include <algorithm>

#include "cc/base/error.h"
#include "cc/base/simd.h"
#include "cc/word2vec/decisions.h"
#include "cc/word2vec/word_index.h"

namespace tf_ps::word2vec {

void FillContexts(const int32_t* text, size_t size, const int64_t* places, const int32_t* radii,
                  size_t count, size_t window, int32_t* contexts) {
  constexpr size_t kPrefetchDistance = 8;
  std::fill_n(contexts, count * 2 * window, kNoLabel);
  for (size_t i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count)
      PrefetchLine(text + std::min<size_t>(places[i + kPrefetchDistance], size));
    const size_t place = places[i], radius = radii[i];
    Require(place < size && radius <= window, "a window lies outside the text");
    size_t first = place, last = place;
    while (first > 0 && place - first < radius && text[first - 1] != kLineEnd) --first;
    while (last + 1 < size && last - place < radius && text[last + 1] != kLineEnd) ++last;
    int32_t* out = contexts + i * 2 * window;
    for (size_t at = first; at < last; ++at) *out++ = text[at + (at >= place)];
  }
}

}  // namespace tf_ps::word2vec
