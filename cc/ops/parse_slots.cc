#include "cc/ops/parse_outputs.h"
#include "cc/parsers/slot_parser.h"

namespace tf_ps::ops {
namespace {

// The outputs are the members of parsers::Parsed, flat. Texts travel as lines of bytes, since
// older TensorFlow releases do not export the C functions for string tensors to an op library.
class ParseSlots {
 public:
  explicit ParseSlots(const Attributes& attributes)
      : syntax_(static_cast<parsers::Syntax>(attributes.Int("syntax"))),
        leading_(attributes.Int("leading")) {}

  static void InferShapes(Shapes& shapes) {
    for (int input = 0; input < 4; ++input) shapes.RequireRank(input, 1);
    for (int output = 0; output < 11; ++output) shapes.Set(output, {kUnknown});
    shapes.Set(11, {2});
  }

  void Compute(Call& call) const {
    const auto text = call.Input<char>(0);
    const parsers::Parsed parsed =
        parsers::ParseSlots({text.data, text.size}, syntax_, Fields(call), leading_);
    CopyToOutput(call, 0, parsed.lines);
    CopyToOutput(call, 1, parsed.ids);
    CopyToOutput(call, 2, parsed.id_weights);
    CopyToOutput(call, 3, parsed.id_counts);
    CopyToOutput(call, 4, parsed.dense);
    CopyToOutput(call, 5, parsed.floats);
    CopyToOutput(call, 6, parsed.float_counts);
    CopyToOutput(call, 7, parsed.text_spans);
    CopyToOutput(call, 8, parsed.bad_lines);
    CopyLines(call, 9, parsed.problems);
    CopyLines(call, 10, std::vector(!parsed.unknown_name.empty(), parsed.unknown_name));
    CopyToOutput(call, 11, std::vector<int32_t>{int32_t(parsed.bytes_read), parsed.lines_read});
  }

 private:
  static std::vector<parsers::Field> Fields(Call& call) {
    const auto joined = call.Input<char>(1);
    const auto kinds = call.Input<int32_t>(2), widths = call.Input<int32_t>(3);
    std::string_view names(joined.data, joined.size);
    Require(size_t(std::count(names.begin(), names.end(), '\n')) == kinds.size &&
                widths.size == kinds.size,
            "`names` must have one line for each of `kinds` and `widths`");
    std::vector<parsers::Field> fields;
    for (size_t i = 0; i < kinds.size; ++i) {
      const size_t end = names.find('\n');
      fields.push_back(
          {std::string(names.substr(0, end)), static_cast<parsers::Kind>(kinds[i]), widths[i]});
      names.remove_prefix(end + 1);
    }
    return fields;
  }

  static void CopyLines(Call& call, int index, const std::vector<std::string>& lines) {
    std::vector<char> joined;
    for (const std::string& line : lines) {
      joined.insert(joined.end(), line.begin(), line.end());
      joined.push_back('\n');
    }
    CopyToOutput(call, index, joined);
  }

  parsers::Syntax syntax_;
  int leading_;
};

const bool registered = Register<ParseSlots>(
    {"TfPsParseSlots",
     {"text: uint8", "names: uint8", "kinds: int32", "widths: int32"},
     {"lines: int32", "ids: int64", "id_weights: float", "id_counts: int32", "dense: float",
      "floats: float", "float_counts: int32", "text_spans: int32", "bad_lines: int32",
      "problems: uint8", "unknown_names: uint8", "bytes_and_lines_read: int32"},
     {"syntax: int", "leading: int"}});

}  // namespace
}  // namespace tf_ps::ops
