// How far predicted click rates are from the observed ones. A scan, which stock ops cannot do fast.

#include <cmath>

#include "cc/ops/kernel.h"

namespace tf_ps::ops {
namespace {

// Neighbouring buckets are joined until their expected clicks are enough to judge by, or given up
// once they span too much.
constexpr double kWidestGroup = 0.01, kLargestRelativeNoise = 0.05;

struct BucketError {
  explicit BucketError(const Attributes&) {}

  static void InferShapes(Shapes& shapes) {
    shapes.RequireRank(0, 1);
    shapes.RequireRank(1, 1);
    shapes.Set(0, {});
  }

  void Compute(Call& call) const {
    const auto negatives = call.Input<double>(0), positives = call.Input<double>(1);
    Require(negatives.size == positives.size, "the two histograms differ in length");
    double start = -1, shown = 0, expected = 0, clicked = 0, errors = 0, judged = 0;
    for (size_t i = 0; i < positives.size; ++i) {
      const double rate = double(i) / positives.size, examples = negatives[i] + positives[i];
      if (std::abs(rate - start) > kWidestGroup) start = rate, shown = expected = clicked = 0;
      shown += examples;
      expected += rate * examples;
      clicked += positives[i];
      if (shown == 0 || expected == 0) continue;
      if (std::sqrt((1 - expected / shown) / expected) >= kLargestRelativeNoise) continue;
      errors += std::abs(clicked / expected - 1) * shown;
      judged += shown;
      start = -1;
    }
    call.Output<double>(0, {})[0] = judged > 0 ? errors / judged : 0;
  }
};

const bool kRegistered = Register<BucketError>(
    {"TfPsBucketError", {"negatives: double", "positives: double"}, {"error: double"}, {}});

}  // namespace
}  // namespace tf_ps::ops
