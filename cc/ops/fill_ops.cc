// FillCvm, its gradients, and the count of shows and clicks: adapters over embedding/fill.h.

#include <algorithm>

#include "cc/base/meters.h"
#include "cc/ops/features.h"

namespace tf_ps::ops {
namespace {

// What FillCvm and its gradients share: their attributes and their first five inputs.
class FillKernel {
 public:
  explicit FillKernel(const Attributes& attributes) {
    filling_.weighted = attributes.Bool("weighted");
    filling_.SetCombiner(attributes.String("combiner"));
    filling_.layout.has_counts = attributes.Bool("has_counts");
    filling_.layout.cvm = attributes.Bool("cvm");
    filling_.layout.wide = attributes.Bool("has_wide");
    filling_.layout.dim = attributes.Int("dim");
    filling_.layout.slots = attributes.Int("slots");
  }

 protected:
  enum { kRows, kIndex, kSplits, kWeights, kExtra, kDeepGradient, kWideGradient };
  using Inputs = Filling::Inputs;

  Inputs Read(Call& call) const {
    return filling_.Check(call.Input<float>(kRows), call.Input<int32_t>(kIndex),
                          call.Input<int64_t>(kSplits), call.Input<float>(kWeights),
                          call.Input<float>(kExtra));
  }

  Filling filling_;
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
    Fill({{in.layout, in.bags, in.rows.data, in.extra, call.Output<float>(0, in.deep).data,
           call.Output<float>(1, in.wide).data}});
  }
};

struct FillCvmGrad : FillKernel {
  using FillKernel::FillKernel;
  static void InferShapes(Shapes& shapes) { shapes.SetLike(0, kRows); }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFillGradient);
    const Inputs in = Read(call);
    FillGradient(in.layout, in.bags, in.rows.data, GradientOf(call, kDeepGradient, in.deep),
                 GradientOf(call, kWideGradient, in.wide), in.rows.shape[0],
                 call.Output<float>(0, in.rows.shape).data);
  }
};

struct FillCvmWeightsGrad : FillKernel {
  using FillKernel::FillKernel;
  static void InferShapes(Shapes& shapes) { shapes.SetLike(0, kWeights); }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFillGradient);
    Require(filling_.weighted, "there are no weights to take a gradient for");
    const Inputs in = Read(call);
    WeightGradient(in.layout, in.bags, in.rows.data, GradientOf(call, kDeepGradient, in.deep),
                   GradientOf(call, kWideGradient, in.wide),
                   call.Output<float>(0, call.Input<float>(kWeights).shape).data);
  }
};

// Each id adds its example's show and click to its key. `strict` has a 0 or a 1 for each feature:
// with 0, clicks that do not fit its ids are left out.
class CountKeys {
 public:
  explicit CountKeys(const Attributes& attributes) : strict_(attributes.String("strict")) {
    Require(int64_t(strict_.size()) == attributes.Int("N"), "`strict` must have N characters");
  }
  static void InferShapes(Shapes& shapes) { shapes.SetAllUnknown(); }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFill);
    const int features = strict_.size();
    const Tensor<const float> given[] = {call.Input<float>(3 * features),
                                         call.Input<float>(3 * features + 1)};
    for (int i = 0; i < features; ++i) {
      const int64_t keys = call.Input<int64_t>(i).size;
      const auto index = call.Input<int32_t>(features + i);
      const auto splits = call.Input<int64_t>(2 * features + i);
      const auto counts = call.Output<float>(i, {keys, 2});
      std::fill_n(counts.data, counts.size, 0.0f);
      for (const int column : {0, 1}) {
        const Tensor<const float>& values = given[column];
        Shape shape = values.shape;
        while (!shape.empty() && shape.back() == 1) shape.pop_back();
        const Shape examples = splits.size ? Shape{int64_t(splits.size - 1)} : index.shape;
        const bool fits = shape.size() <= examples.size() &&
                          std::equal(shape.begin(), shape.end(), examples.begin());
        if (!fits && column == 1 && strict_[i] == '0') continue;
        Require(fits, column ? "clicks" : "shows", " of shape ", ToString(values.shape),
                " do not match the leading axes of the ids, ", ToString(examples));
        const Bags bags = MakeBags(index, splits, shape.size());
        bags.Check(keys);
        AddPerKey(bags, values.data, !shape.empty(), keys, counts.data + column, 2);
      }
    }
  }

 private:
  std::string strict_;
};

Signature FillSignature(const char* name, bool is_gradient, std::vector<const char*> outputs) {
  Signature signature{
      name,
      {"rows: float", "index: int32", "splits: int64", "weights: float", "extra: float"},
      std::move(outputs),
      {"combiner: {'none', 'sum', 'mean', 'sqrtn', 'max'}", "weighted: bool", "has_counts: bool",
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
    Register<CountKeys>({"TfPsCountKeys",
                         {"keys: N * int64", "index: N * int32", "splits: N * int64", "show: float",
                          "click: float"},
                         {"counts: N * float"},
                         {"N: int >= 1", "strict: string"}});

}  // namespace
}  // namespace tf_ps::ops
