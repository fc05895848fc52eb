// Negative sampling, NCE and hierarchical sigmoid are one thing: each example answers some
// yes-or-no questions, each by the dot product of its input with one row. They differ in which rows
// they ask.
#ifndef CC_WORD2VEC_DECISIONS_H_
#define CC_WORD2VEC_DECISIONS_H_

#include <cstddef>
#include <cstdint>

#include "cc/base/error.h"

namespace tf_ps::word2vec {

constexpr int64_t kNoLabel = -1;

// `per_example` labels for each example, of which any may be kNoLabel.
struct Labels {
  const int64_t* values;
  size_t examples, per_example;
};

// Where to write the decisions of a batch.
struct Decisions {
  int64_t* keys;
  bool* answers;
};

inline void CheckClass(const char* what, int64_t value, int64_t classes) {
  Require(value >= 0 && value < classes, what, " ", value, " is not one of the ", classes,
          " classes, which are numbered from 0");
}

// Checks the labels, and writes the `examples + 1` offsets at which each example's decisions begin,
// given that a label makes `count(label)` of them.
template <class Count>
void SplitDecisions(const Labels& labels, int64_t classes, Count count, int64_t* splits) {
  int64_t total = splits[0] = 0;
  const int64_t* label = labels.values;
  for (size_t example = 0; example < labels.examples; ++example) {
    for (size_t i = 0; i < labels.per_example; ++i, ++label) {
      if (*label == kNoLabel) continue;
      CheckClass("the label", *label, classes);
      total += count(*label);
    }
    splits[example + 1] = total;
  }
}

}  // namespace tf_ps::word2vec

#endif  // CC_WORD2VEC_DECISIONS_H_
