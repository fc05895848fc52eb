// What the ops that fill activations share: a feature's attributes, and its checked inputs.
#ifndef CC_OPS_FEATURES_H_
#define CC_OPS_FEATURES_H_

#include "cc/embedding/fill.h"
#include "cc/ops/kernel.h"

namespace tf_ps::ops {

// Bags by `splits` if there are any, and otherwise one for each place along the first `axes` axes.
Bags MakeBags(const Tensor<const int32_t>& index, const Tensor<const int64_t>& splits, size_t axes);

// How a feature's rows become its activations.
struct Filling {
  // One batch.
  struct Inputs {
    Tensor<const float> rows;
    const float* extra;
    Bags bags;
    FillLayout layout;
    Shape deep, wide;
  };

  // "none", "sum", "mean", "sqrtn" or "max".
  void SetCombiner(const std::string& name);

  // Throws unless the tensors fit each other and the layout.
  Inputs Check(const Tensor<const float>& rows, const Tensor<const int32_t>& index,
               const Tensor<const int64_t>& splits, const Tensor<const float>& weights,
               const Tensor<const float>& extra) const;

  bool weighted = false, pooled = false;
  FillLayout layout;
};

// The values of a gradient, which must have `shape`.
const float* GradientOf(Call& call, int input, const Shape& shape);

}  // namespace tf_ps::ops

#endif  // CC_OPS_FEATURES_H_
