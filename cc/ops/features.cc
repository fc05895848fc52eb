#include "cc/ops/features.h"

#include <functional>
#include <numeric>

namespace tf_ps::ops {
namespace {

size_t Product(Shape::const_iterator first, Shape::const_iterator last) {
  return std::accumulate(first, last, size_t{1}, std::multiplies<>());
}

}  // namespace

Bags MakeBags(const Tensor<const int32_t>& index, const Tensor<const int64_t>& splits,
              size_t axes) {
  if (splits.size) return {index.data, nullptr, index.size, splits.size - 1, splits.data};
  const auto bag_axes = index.shape.begin() + axes;
  return {index.data, nullptr,
          index.size, Product(index.shape.begin(), bag_axes),
          nullptr,    Product(bag_axes, index.shape.end())};
}

void Filling::SetCombiner(const std::string& name) {
  pooled = name != "none";
  layout.combiner = name == "mean"    ? Combiner::kMean
                    : name == "sqrtn" ? Combiner::kSqrtn
                    : name == "max"   ? Combiner::kMax
                                      : Combiner::kSum;
}

Filling::Inputs Filling::Check(const Tensor<const float>& rows, const Tensor<const int32_t>& index,
                               const Tensor<const int64_t>& splits,
                               const Tensor<const float>& weights,
                               const Tensor<const float>& extra) const {
  Require(layout.dim > 0 && layout.slots > 0, "a feature needs a width and a slot");
  Require(layout.has_counts || !layout.cvm, "the CVM columns need rows that have counts");
  Require(!weighted || layout.combiner != Combiner::kMax, "the max combiner takes no weights");
  Require(rows.shape.size() == 2 && size_t(rows.shape[1]) == layout.row_width(),
          "the rows must be ", layout.row_width(), " wide, but have shape ", Printed{rows.shape});
  Require(!pooled || !index.shape.empty(), "a combiner needs ids with an axis to pool");
  Bags bags = MakeBags(index, splits, index.shape.size() - pooled);
  bags.Check(rows.shape[0]);
  if (weighted) {
    Require(weights.shape == index.shape, "the weights must have the shape of the ids, ",
            Printed{index.shape}, ", but have ", Printed{weights.shape});
    bags.weights = weights.data;
  }
  Require(bags.count % layout.slots == 0, "every example must have ", layout.slots, " slots");
  const int64_t lines = bags.count / layout.slots;
  Require(extra.shape.size() == 2 && (extra.shape[1] == 0 || extra.shape[0] == lines),
          "the dense features must have a line for each of ", lines, " examples, but have shape ",
          Printed{extra.shape});
  FillLayout sized = layout;
  sized.extra = extra.shape[1];
  const Shape wide{layout.sums_wide ? lines : int64_t(bags.count), layout.wide};
  return {rows, extra.data, bags, sized, {lines, int64_t(sized.line_width())}, wide};
}

const float* GradientOf(Call& call, int input, const Shape& shape) {
  const auto gradient = call.Input<float>(input);
  Require(gradient.shape == shape, "a gradient has shape ", Printed{gradient.shape}, ", not ",
          Printed{shape});
  return gradient.data;
}

}  // namespace tf_ps::ops
