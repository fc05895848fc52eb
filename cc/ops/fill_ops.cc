// FillCvm and its gradients: adapters over embedding/fill.h.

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
        FillSignature("TfPsFillCvmWeightsGrad", true, {"d_weights: float"}));

}  // namespace
}  // namespace tf_ps::ops
