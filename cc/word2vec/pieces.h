#ifndef CC_WORD2VEC_PIECES_H_
#define CC_WORD2VEC_PIECES_H_

#include "cc/base/parallel.h"

namespace tf_ps::word2vec {

// Calls `body(first, end)` for ranges that cover `count` items, on several threads if those hold
// enough `decisions` to pay for waking them.
template <class Body>
void InPieces(size_t count, size_t decisions, const Body& body) {
  const bool share = decisions >= 1 << 14;
  const size_t pieces = share ? 16 * ThreadCount() : 1;
  ParallelFor(pieces, share,
              [&](size_t piece) { body(count * piece / pieces, count * (piece + 1) / pieces); });
}

}  // namespace tf_ps::word2vec

#endif  // CC_WORD2VEC_PIECES_H_
