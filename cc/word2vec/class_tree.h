// A binary tree whose leaves are classes. Each inner node is a decision, and its number is its key.
#ifndef CC_WORD2VEC_CLASS_TREE_H_
#define CC_WORD2VEC_CLASS_TREE_H_

#include "cc/word2vec/decisions.h"

namespace tf_ps::word2vec {

// A link is twice the number of the inner node above, plus the answer that leads down from it.
struct ClassTree {
  const int32_t* links;   // of each class, and then of each inner node; the root's is not read
  const int32_t* depths;  // of each class
  int64_t classes;

  void Split(const Labels& labels, int64_t* splits) const;
  // Each label's path, from the root down.
  void Write(const Labels& labels, const int64_t* splits, Decisions out) const;
};

// Writes Huffman's tree: `2 * classes - 1` links and `classes` depths. Inner nodes are numbered as
// they are made, so the root is `classes - 2`. The lighter child is "no"; of equal weights, classes
// go before inner nodes and higher classes before lower. Stored rows depend on all of that.
void BuildHuffmanTree(const double* counts, size_t classes, int32_t* links, int32_t* depths);

}  // namespace tf_ps::word2vec

#endif  // CC_WORD2VEC_CLASS_TREE_H_
