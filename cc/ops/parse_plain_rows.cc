#include "cc/ops/parse_outputs.h"
#include "cc/parsers/plain_rows.h"

namespace tf_ps::ops {
namespace {

// The outputs are the members of parsers::Rows, flat, and all empty if the rows are not plain.
class ParsePlainRows {
 public:
  explicit ParsePlainRows(const Attributes& attributes)
      : delimiter_(attributes.Int("delimiter")),
        width_(attributes.Int("width")),
        decimal_points_(attributes.Bool("decimal_points")) {}

  static void InferShapes(Shapes& shapes) {
    for (int input = 0; input < 5; ++input) shapes.RequireRank(input, 1);
    for (int output = 0; output < 3; ++output) shapes.Set(output, {kUnknown});
  }

  void Compute(Call& call) const {
    const auto text = call.Input<char>(0);
    const parsers::RowFormat format{delimiter_,
                                    width_,
                                    decimal_points_,
                                    Vector<int32_t>(call, 1),
                                    Vector<int32_t>(call, 2),
                                    Vector<int32_t>(call, 3),
                                    Vector<uint64_t>(call, 4)};
    const auto rows =
        parsers::ParsePlainRows({text.data, text.size}, format).value_or(parsers::Rows());
    CopyToOutput(call, 0, rows.keys);
    CopyToOutput(call, 1, rows.numbers);
    CopyToOutput(call, 2, rows.text_spans);
  }

 private:
  template <class T>
  static std::vector<T> Vector(Call& call, int index) {
    const auto tensor = call.Input<T>(index);
    return {tensor.data, tensor.data + tensor.size};
  }

  char delimiter_;
  size_t width_;
  bool decimal_points_;
};

const bool registered = Register<ParsePlainRows>(
    {"TfPsParsePlainRows",
     {"text: uint8", "slots: int32", "numbers: int32", "texts: int32", "salts: int64"},
     {"keys: int64", "dense: float", "text_spans: int32"},
     {"delimiter: int", "width: int >= 1", "decimal_points: bool"}});

}  // namespace
}  // namespace tf_ps::ops
