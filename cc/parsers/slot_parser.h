// Parses lines of slot text into packed arrays.
#ifndef CC_PARSERS_SLOT_PARSER_H_
#define CC_PARSERS_SLOT_PARSER_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tf_ps::parsers {

// tf_ps/data/formats/native_parsers.py repeats the numbers of both enums.
enum class Syntax : int {
  kCounted = 0,    // 2 901 77 1 0.5
  kNameValue = 1,  // item:901 item:77 price:0.5
  kValueName = 2,  // 901:item 77:item 0.5:price
  kLibsvm = 3,     // 1 901:0.5 77:1
  kLibffm = 4,     // 1 item:901:0.5 item:77:1
};

enum class Kind : int {
  kIds = 0,     // up to `width` keys; 0 is padding and is dropped
  kDense = 1,   // `width` floats, or none, which reads as NaN
  kFloats = 2,  // up to `width` floats
  kText = 3,    // one token, or none
  kUnused = 4,
};

struct Field {
  std::string name;
  Kind kind;
  int32_t width;
};

// Libsvm and libffm number their features from 0 or from 1, and key 0 is padding.
constexpr uint64_t kLibsvmZeroKey = uint64_t{1} << 63;

// Fields of one kind are in the order in which they were declared.
struct Parsed {
  std::vector<int32_t> lines;  // of each example, from 0 at the start of the text
  std::vector<uint64_t> ids;
  std::vector<float> id_weights;   // libsvm and libffm only
  std::vector<int32_t> id_counts;  // [example, kIds field]
  std::vector<float> dense;        // [example, sum of the widths]
  std::vector<float> floats;
  std::vector<int32_t> float_counts;  // [example, kFloats field]
  std::vector<int32_t> text_spans;    // [example, kText field, begin and end in the text]

  std::vector<int32_t> bad_lines;  // these left nothing in the arrays above
  std::vector<std::string> problems;
  std::string unknown_name;  // the first name in the text that no field has

  size_t bytes_read = 0;
  int32_t lines_read = 0;
};

// Reads whole lines from `text`, at least one, and stops early when the output has grown large or
// many lines were bad: see `bytes_read`. Blank lines are skipped.
//
// `leading` is the field of a first token without a colon, or -1. Libsvm's pairs go to its one kIds
// field. Throws tf_ps::Error only if the arguments do not fit together.
Parsed ParseSlots(std::string_view text, Syntax syntax, const std::vector<Field>& fields,
                  int leading);

}  // namespace tf_ps::parsers

#endif  // CC_PARSERS_SLOT_PARSER_H_
