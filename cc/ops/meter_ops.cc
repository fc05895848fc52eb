// Lets a graph count, and time a stretch of itself.

#include <algorithm>
#include <sstream>

#include "cc/base/meters.h"
#include "cc/ops/kernel.h"

namespace tf_ps::ops {
namespace {

struct Clock {
  explicit Clock(const Attributes&) {}
  static void InferShapes(Shapes& shapes) { shapes.Set(0, {}); }
  void Compute(Call& call) const { call.Output<int64_t>(0, {})[0] = Nanoseconds(); }
};

// Several in one op, since each op more costs a step some microseconds.
class AddToMeters {
 public:
  explicit AddToMeters(const Attributes& attributes) : since_(attributes.Bool("since")) {
    std::istringstream names(attributes.String("meters"));
    for (std::string name; names >> name;) {
      const auto found = std::find(kMeterNames.begin(), kMeterNames.end(), name);
      Require(found != kMeterNames.end(), "there is no meter '", name, "'");
      meters_.push_back(static_cast<Meter>(found - kMeterNames.begin()));
    }
    Require(int64_t(meters_.size()) == attributes.Int("N"), "each value needs a meter");
  }

  static void InferShapes(Shapes&) {}

  void Compute(Call& call) const {
    for (size_t i = 0; i < meters_.size(); ++i) {
      const int64_t value = call.Input<int64_t>(i).scalar();
      AddTo(meters_[i], since_ && i == 0 ? Nanoseconds() - value : value);
    }
  }

 private:
  bool since_;  // the first value is an earlier reading of the clock
  std::vector<Meter> meters_;
};

const bool kRegistered =
    Register<Clock>({"TfPsClock", {}, {"nanoseconds: int64"}, {}, /*stateful=*/true}) &&
    Register<AddToMeters>({"TfPsAddToMeters",
                           {"values: N * int64"},
                           {},
                           {"N: int >= 1", "meters: string", "since: bool"},
                           /*stateful=*/true});

}  // namespace
}  // namespace tf_ps::ops
