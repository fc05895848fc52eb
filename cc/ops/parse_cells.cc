#include "cc/ops/parse_outputs.h"
#include "cc/parsers/cell_text.h"

namespace tf_ps::ops {
namespace {

// Takes the two buffers of an Arrow string array, so that no string tensor has to be made.
class ParseCells {
 public:
  explicit ParseCells(const Attributes&) {}

  static void InferShapes(Shapes& shapes) {
    for (int input = 0; input < 4; ++input) shapes.RequireRank(input, 1);
    for (int output = 0; output < 2; ++output) shapes.Set(output, {kUnknown});
  }

  void Compute(Call& call) const {
    const auto text = call.Input<char>(0);
    const auto offsets = call.Input<int32_t>(1), column_sizes = call.Input<int32_t>(2);
    const auto salts = call.Input<uint64_t>(3);
    Require(offsets.size > 0, "`offsets` needs one element more than there are cells");
    Require(salts.size == column_sizes.size, "`salts` needs one element for each column");
    const auto keys = call.Output<uint64_t>(0, {int64_t(offsets.size - 1)});

    constexpr char kWrongSizes[] = "`column_sizes` must add up to the number of cells";
    std::vector<int32_t> rounded;
    size_t first = 0;
    for (size_t column = 0; column < salts.size; first += column_sizes[column++]) {
      const size_t count = column_sizes[column];
      Require(count <= keys.size - first, kWrongSizes);
      for (size_t i = first; i < first + count; ++i) {
        const int32_t begin = offsets[i], end = offsets[i + 1];
        Require(0 <= begin && begin <= end && size_t(end) <= text.size,
                "`offsets` must rise, and stay within `text`");
        const std::string_view cell(text.data + begin, end - begin);
        if (!parsers::CellKey(cell, salts[column], keys[i])) rounded.push_back(i);
      }
    }
    Require(first == keys.size, kWrongSizes);
    CopyToOutput(call, 1, rounded);
  }
};

const bool registered =
    Register<ParseCells>({"TfPsParseCells",
                          {"text: uint8", "offsets: int32", "column_sizes: int32", "salts: int64"},
                          {"keys: int64", "rounded: int32"},
                          {}});

}  // namespace
}  // namespace tf_ps::ops
