// FillCvm, its gradients, and the count of shows and clicks: adapters over client/fill.h.

#include <algorithm>
#include <functional>
#include <numeric>

#include "cc/client/fill.h"
#include "cc/client/meters.h"
#include "cc/ops/kernel.h"

namespace tf_ps::ops {
namespace {

size_t Product(Shape::const_iterator first, Shape::const_iterator last) {
  return std::accumulate(first, last, size_t{1}, std::multiplies<>());
}

// Bags by `splits` if there are any, and otherwise one for each place along the first `axes` axes.
Bags MakeBags(const Tensor<const int32_t>& index, const Tensor<const int64_t>& splits,
              size_t axes) {
  if (splits.size) return {index.data, nullptr, index.size, splits.size - 1, splits.data};
  const auto cut = index.shape.begin() + axes;
  return {index.data, nullptr,
          index.size, Product(index.shape.begin(), cut),
          nullptr,    Product(cut, index.shape.end())};
}

// What FillCvm and its gradients share: their attributes and their first five inputs.
class FillKernel {
 public:
  explicit FillKernel(const Attributes& attributes) : weighted_(attributes.Bool("weighted")) {
    const std::string combiner = attributes.String("combiner");
    pooled_ = combiner != "none";
    layout_.combiner = combiner == "mean"    ? Combiner::kMean
                       : combiner == "sqrtn" ? Combiner::kSqrtn
                                             : Combiner::kSum;
    layout_.has_counts = attributes.Bool("has_counts");
    layout_.cvm = attributes.Bool("cvm");
    layout_.wide = attributes.Bool("has_wide");
    layout_.dim = attributes.Int("dim");
    layout_.slots = attributes.Int("slots");
    Require(layout_.has_counts || !layout_.cvm, "the CVM columns need rows that have counts");
  }

 protected:
  enum { kRows, kIndex, kSplits, kWeights, kExtra, kDeepGradient, kWideGradient };

  struct Inputs {
    Tensor<const float> rows;
    const float* extra;
    Bags bags;
    FillLayout layout;
    Shape deep, wide;
  };

  Inputs Read(Call& call) const {
    const auto rows = call.Input<float>(kRows), extra = call.Input<float>(kExtra);
    const auto weights = call.Input<float>(kWeights);
    const auto index = call.Input<int32_t>(kIndex);
    Require(rows.shape.size() == 2 && size_t(rows.shape[1]) == layout_.row_width(),
            "the rows must be ", layout_.row_width(), " wide, but have shape ",
            ToString(rows.shape));
    Require(!pooled_ || !index.shape.empty(), "a combiner needs ids with an axis to pool");
    Bags bags = MakeBags(index, call.Input<int64_t>(kSplits), index.shape.size() - pooled_);
    bags.Check(rows.shape[0]);
    if (weighted_) {
      Require(weights.shape == index.shape, "the weights must have the shape of the ids, ",
              ToString(index.shape), ", but have ", ToString(weights.shape));
      bags.weights = weights.data;
    }
    FillLayout layout = layout_;
    Require(bags.count % layout.slots == 0, "every example must have ", layout.slots, " slots");
    const int64_t lines = bags.count / layout.slots;
    Require(extra.shape.size() == 2 && (extra.shape[1] == 0 || extra.shape[0] == lines),
            "the dense features must have a line for each of ", lines, " examples, but have shape ",
            ToString(extra.shape));
    layout.extra = extra.shape[1];
    return {rows,
            extra.data,
            bags,
            layout,
            {lines, int64_t(layout.line_width())},
            {lines, layout.wide}};
  }

  static const float* Gradient(Call& call, int input, const Shape& shape) {
    const auto gradient = call.Input<float>(input);
    Require(gradient.shape == shape, "a gradient has shape ", ToString(gradient.shape), ", not ",
            ToString(shape));
    return gradient.data;
  }

  bool weighted_, pooled_;
  FillLayout layout_;
};

struct FillCvm : FillKernel {
  using FillKernel::FillKernel;

  static void InferShapes(Shapes& shapes) {
    shapes.RequireRank(kRows, 2);
    shapes.RequireRank(kSplits, 1);
    shapes.RequireRank(kExtra, 2);
    shapes.Set(0, {kUnknown, kUnknown});
    shapes.Set(1, {kUnknown, kUnknown});
  }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFill);
    const Inputs in = Read(call);
    Fill(in.layout, in.bags, in.rows.data, in.extra, call.Output<float>(0, in.deep).data,
         call.Output<float>(1, in.wide).data);
  }
};

struct FillCvmGrad : FillKernel {
  using FillKernel::FillKernel;
  static void InferShapes(Shapes& shapes) { shapes.SetLike(0, kRows); }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFillGradient);
    const Inputs in = Read(call);
    FillGradient(in.layout, in.bags, Gradient(call, kDeepGradient, in.deep),
                 Gradient(call, kWideGradient, in.wide), in.rows.shape[0],
                 call.Output<float>(0, in.rows.shape).data);
  }
};

struct FillCvmWeightsGrad : FillKernel {
  using FillKernel::FillKernel;
  static void InferShapes(Shapes& shapes) { shapes.SetLike(0, kWeights); }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFillGradient);
    Require(weighted_, "there are no weights to take a gradient for");
    const Inputs in = Read(call);
    WeightGradient(in.layout, in.bags, in.rows.data, Gradient(call, kDeepGradient, in.deep),
                   Gradient(call, kWideGradient, in.wide),
                   call.Output<float>(0, call.Input<float>(kWeights).shape).data);
  }
};

// Each id adds its example's show and click to its key.
class CountKeys {
 public:
  explicit CountKeys(const Attributes& attributes) : strict_(attributes.Bool("strict")) {}
  static void InferShapes(Shapes& shapes) { shapes.Set(0, {kUnknown, 2}); }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFill);
    const int64_t keys = call.Input<int64_t>(0).size;
    const auto index = call.Input<int32_t>(1);
    const auto splits = call.Input<int64_t>(2);
    const auto counts = call.Output<float>(0, {keys, 2});
    std::fill_n(counts.data, counts.size, 0.0f);
    for (const int column : {0, 1}) {
      const auto values = call.Input<float>(3 + column);
      Shape shape = values.shape;
      while (!shape.empty() && shape.back() == 1) shape.pop_back();
      const Shape examples = splits.size ? Shape{int64_t(splits.size - 1)} : index.shape;
      const bool fits = shape.size() <= examples.size() &&
                        std::equal(shape.begin(), shape.end(), examples.begin());
      if (!fits && column == 1 && !strict_) continue;
      Require(fits, column ? "clicks" : "shows", " of shape ", ToString(values.shape),
              " do not match the leading axes of the ids, ", ToString(examples));
      const Bags bags = MakeBags(index, splits, shape.size());
      bags.Check(keys);
      AddPerKey(bags, values.data, !shape.empty(), counts.data + column, 2);
    }
  }

 private:
  bool strict_;  // otherwise clicks that do not fit the ids are left out
};

Signature FillSignature(const char* name, bool is_gradient, std::vector<const char*> outputs) {
  Signature signature{
      name,
      {"rows: float", "index: int32", "splits: int64", "weights: float", "extra: float"},
      std::move(outputs),
      {"combiner: {'none', 'sum', 'mean', 'sqrtn'}", "weighted: bool", "has_counts: bool",
       "cvm: bool", "has_wide: bool", "dim: int >= 1", "slots: int >= 1"}};
  if (is_gradient)
    signature.inputs.insert(signature.inputs.end(), {"d_deep: float", "d_wide: float"});
  return signature;
}

const bool kRegistered =
    Register<FillCvm>(FillSignature("TfPsFillCvm", false, {"deep: float", "wide: float"})) &&
    Register<FillCvmGrad>(FillSignature("TfPsFillCvmGrad", true, {"d_rows: float"})) &&
    Register<FillCvmWeightsGrad>(
        FillSignature("TfPsFillCvmWeightsGrad", true, {"d_weights: float"})) &&
    Register<CountKeys>(
        {"TfPsCountKeys",
         {"keys: int64", "index: int32", "splits: int64", "show: float", "click: float"},
         {"counts: float"},
         {"strict: bool"}});

}  // namespace
}  // namespace tf_ps::ops
