#include "cc/ops/kernel.h"

namespace tf_ps::ops {
namespace {

// Fails with `message` unless that is empty. An exception in a dataset's Python generator would be
// logged with its traceback, and tf.Assert escapes its text.
class ParseFailure {
 public:
  explicit ParseFailure(const Attributes&) {}

  static void InferShapes(Shapes& shapes) { shapes.RequireRank(0, 0); }

  void Compute(Call& call) const {
    const auto message = call.Input<TF_TString>(0);
    Require(message.size == 1, "`message` must be a scalar");
    const std::string_view text(TF_StringGetDataPointer(message.data),
                                TF_StringGetSize(message.data));
    Require(text.empty(), text);
  }
};

const bool registered =
    Register<ParseFailure>({"TfPsParseFailure", {"message: string"}, {}, {}, /*stateful=*/true});

}  // namespace
}  // namespace tf_ps::ops
