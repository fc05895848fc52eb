#include "cc/word2vec/class_tree.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cc/word2vec/pieces.h"

namespace tf_ps::word2vec {

void ClassTree::Split(const Labels& labels, int64_t* splits) const {
  auto depth = [&](int64_t label) {
    Require(depths[label] >= 0, "the tree is damaged");
    return depths[label];
  };
  SplitDecisions(labels, classes, depth, splits);
}

void ClassTree::Write(const Labels& labels, const int64_t* splits, Decisions out) const {
  InPieces(labels.examples, splits[labels.examples], [&](size_t first, size_t end) {
    const ClassTree tree = *this;  // a copy, which the stores cannot alias
    const Decisions to = out;
    int64_t start = splits[first];
    for (size_t i = first * labels.per_example; i < end * labels.per_example; ++i) {
      const int64_t label = labels.values[i];
      if (label == kNoLabel) continue;
      int64_t below = label;
      for (int64_t at = start + tree.depths[label]; at-- > start;) {
        const uint32_t link = tree.links[below], node = link / 2;
        Require(node < tree.classes - 1, "the tree is damaged");
        to.keys[at] = node;
        to.answers[at] = link % 2;
        below = tree.classes + node;
      }
      start += tree.depths[label];
    }
  });
}

void BuildHuffmanTree(const double* counts, size_t classes, int32_t* links, int32_t* depths) {
  Require(classes >= 2 && classes <= size_t{1} << 30, "a tree needs from 2 to 2^30 classes");
  std::vector<int32_t> leaves(classes);
  std::iota(leaves.rbegin(), leaves.rend(), 0);
  std::stable_sort(leaves.begin(), leaves.end(),
                   [&](int32_t a, int32_t b) { return counts[a] < counts[b]; });
  // Inner nodes are made in the order of their weights, so two queues do the work of a heap.
  std::vector<double> weights(classes - 1);
  size_t leaf = 0, inner = 0;
  for (size_t node = 0; node < classes - 1; ++node) {
    for (const int answer : {0, 1}) {
      const bool is_leaf =
          leaf < classes && (inner == node || counts[leaves[leaf]] <= weights[inner]);
      weights[node] += is_leaf ? counts[leaves[leaf]] : weights[inner];
      links[is_leaf ? leaves[leaf++] : classes + inner++] = 2 * node + answer;
    }
  }
  links[2 * classes - 2] = -1;
  std::vector<int32_t> inner_depths(classes - 1);
  for (size_t node = classes - 2; node-- > 0;) {
    inner_depths[node] = inner_depths[links[classes + node] / 2] + 1;
  }
  for (size_t i = 0; i < classes; ++i) depths[i] = inner_depths[links[i] / 2] + 1;
}

}  // namespace tf_ps::word2vec
