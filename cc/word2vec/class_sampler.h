// Sets negative classes against each label, in constant time for each by Walker's alias method.
#ifndef CC_WORD2VEC_CLASS_SAMPLER_H_
#define CC_WORD2VEC_CLASS_SAMPLER_H_

#include "cc/word2vec/decisions.h"

namespace tf_ps::word2vec {

// A draw lands on a class, stays there with probability `stay` / 2^32, and else takes `other`.
struct Alias {
  uint32_t stay, other;
};

// One alias for each class, so that classes are drawn in proportion to their positive `weights`.
void BuildAliases(const double* weights, size_t classes, Alias* aliases);

struct ClassSampler {
  const Alias* aliases;  // null draws uniformly
  int64_t classes, negatives;
  const int64_t* given = nullptr;  // `negatives` for each label, to use instead of drawing

  void Split(const Labels& labels, int64_t* splits) const;
  // Each label with the answer yes, and then its negatives with no. They are drawn with replacement
  // and may be the label itself. They follow from the seed, the label and its place, so workers
  // that share a seed do not share their draws.
  void Write(const Labels& labels, const int64_t* splits, uint64_t seed, Decisions out) const;
};

}  // namespace tf_ps::word2vec

#endif  // CC_WORD2VEC_CLASS_SAMPLER_H_
