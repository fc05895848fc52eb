#ifndef CC_WORD2VEC_CONTEXTS_H_
#define CC_WORD2VEC_CONTEXTS_H_

#include <cstddef>
#include <cstdint>

namespace tf_ps::word2vec {

// For each of `count` places in `text`, writes `2 * window` numbers: the words on its line within
// its radius, in their order, and then -1. `text` is as WordIndex::Encode writes it.
void FillContexts(const int32_t* text, size_t size, const int64_t* places, const int32_t* radii,
                  size_t count, size_t window, int32_t* contexts);

}  // namespace tf_ps::word2vec

#endif  // CC_WORD2VEC_CONTEXTS_H_
