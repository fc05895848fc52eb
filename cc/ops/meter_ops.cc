// Lets a graph count, and time a stretch of itself.

#include <algorithm>

#include "cc/client/meters.h"
#include "cc/ops/kernel.h"

namespace tf_ps::ops {
namespace {

struct Clock {
  explicit Clock(const Attributes&) {}
  static void InferShapes(Shapes& shapes) { shapes.Set(0, {}); }
  void Compute(Call& call) const { call.Output<int64_t>(0, {})[0] = Nanoseconds(); }
};

class AddToMeter {
 public:
  explicit AddToMeter(const Attributes& attributes) : since_(attributes.Bool("since")) {
    const std::string name = attributes.String("meter");
    const auto found = std::find(kMeterNames.begin(), kMeterNames.end(), name);
    Require(found != kMeterNames.end(), "there is no meter '", name, "'");
    meter_ = static_cast<Meter>(found - kMeterNames.begin());
  }

  static void InferShapes(Shapes& shapes) { shapes.RequireRank(0, 0); }

  void Compute(Call& call) const {
    const int64_t value = call.Input<int64_t>(0).scalar();
    AddTo(meter_, since_ ? Nanoseconds() - value : value);
  }

 private:
  bool since_;  // the value is an earlier reading of the clock
  Meter meter_;
};

const bool kRegistered =
    Register<Clock>({"TfPsClock", {}, {"nanoseconds: int64"}, {}, /*stateful=*/true}) &&
    Register<AddToMeter>({"TfPsAddToMeter",
                          {"value: int64"},
                          {},
                          {"meter: string", "since: bool"},
                          /*stateful=*/true});

}  // namespace
}  // namespace tf_ps::ops
