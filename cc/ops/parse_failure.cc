#include "cc/ops/kernel.h"

namespace tf_ps::ops {
namespace {

// Fails with `message` unless that is empty. An exception in a dataset's Python generator would be
// logged with its traceback, and tf.Assert escapes its text.
class ParseFailure {
 public:
  explicit ParseFailure(const Attributes&) {}

  static void InferShapes(Shapes& shapes) { shapes.RequireRank(0, 1); }

  void Compute(Call& call) const {
    const auto message = call.Input<char>(0);
    Require(message.size == 0, std::string_view(message.data, message.size));
  }
};

const bool registered =
    Register<ParseFailure>({"TfPsParseFailure", {"message: uint8"}, {}, {}, /*stateful=*/true});

}  // namespace
}  // namespace tf_ps::ops
