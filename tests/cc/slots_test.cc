#include <doctest/doctest.h>

#include <cmath>
#include <string>

#include "cc/base/error.h"
#include "cc/parsers/cell_text.h"
#include "cc/parsers/numbers.h"
#include "cc/parsers/plain_rows.h"
#include "cc/parsers/slot_parser.h"

namespace tf_ps::parsers {
namespace {

using Ids = std::vector<uint64_t>;
using Ints = std::vector<int32_t>;
using Floats = std::vector<float>;

const std::vector<Field> kFields = {
    {"y", Kind::kText, 1}, {"a", Kind::kIds, 3}, {"v", Kind::kDense, 2}, {"b", Kind::kIds, 3}};

TEST_CASE("ids reach 2^64 - 1 and no further") {
  uint64_t id = 0;
  CHECK((ParseId("18446744073709551615", id) && id == UINT64_MAX));
  CHECK((ParseId("-9223372036854775808", id) && id == uint64_t{1} << 63));
  CHECK((ParseId("0000000000000000000000007", id) && id == 7));
  for (const char* bad : {"", "-", "18446744073709551616", "-9223372036854775809", "1e3", "1:"}) {
    CHECK_FALSE(ParseId(bad, id));
  }
}

TEST_CASE("floats may underflow but not overflow") {
  float value = 1;
  CHECK((ParseFloat("1e-60", value) && value == 0));
  CHECK((ParseFloat("+.5", value) && value == 0.5f));
  for (const char* bad : {"", "+", "+-1", "1e60", "inf", "1,5", "1.5x"}) {
    CHECK_FALSE(ParseFloat(bad, value));
  }
}

TEST_CASE("the three syntaxes give one result") {
  for (const auto& [syntax, text] : {std::pair(Syntax::kCounted, "1 1 2 7 8 2 0.5 0 2 0 9"),
                                     std::pair(Syntax::kNameValue, "b:9 a:7 v:.5 y:1 a:8 v:0\r\n"),
                                     std::pair(Syntax::kValueName, "7:a 9:b 8:a 0.5:v 0:v 1:y")}) {
    const Parsed parsed = ParseSlots(text, syntax, kFields, -1);
    CHECK(parsed.ids == Ids{7, 8, 9});
    CHECK(parsed.id_counts == Ints{2, 1});
    CHECK(parsed.dense == Floats{0.5, 0});
    CHECK(std::string(text + parsed.text_spans[0], text + parsed.text_spans[1]) == "1");
  }
}

TEST_CASE("a bad line leaves nothing behind") {
  const Parsed parsed = ParseSlots("a:1\n\na:2 v:1 b:x\nb:3", Syntax::kNameValue, kFields, -1);
  CHECK(parsed.lines == Ints{0, 3});
  CHECK(parsed.bad_lines == Ints{2});
  CHECK(parsed.ids == Ids{1, 3});
  CHECK(std::isnan(parsed.dense.at(2)));
}

TEST_CASE("short lines of a wide layout are read in bounded pieces") {
  std::string text;
  for (int i = 0; i < 1000; ++i) text += "a:1\n";
  const Parsed parsed = ParseSlots(text, Syntax::kNameValue,
                                   {{"a", Kind::kIds, 1}, {"v", Kind::kDense, 1 << 20}}, -1);
  CHECK(parsed.lines_read == 4);
  CHECK(parsed.bytes_read == 16);
}

TEST_CASE("arguments that do not fit are refused") {
  CHECK_THROWS_AS(ParseSlots("", Syntax::kCounted, {}, -1), Error);
  CHECK_THROWS_AS(ParseSlots("", Syntax::kLibsvm, kFields, 0), Error);
  CHECK_THROWS_AS(ParseSlots("", Syntax::kNameValue, kFields, 4), Error);
  CHECK_THROWS_AS(ParseSlots("", Syntax::kCounted, {{"v", Kind::kDense, -1}}, -1), Error);
  CHECK_THROWS_AS(ParsePlainRows("", {',', 2, true, {}, {2}, {}, {}}), Error);
}

TEST_CASE("a category has one spelling") {
  for (const char* seven : {"7", " 7\t", "7.0", "7,00", "7.000000",
                            "\xC2\xA0"
                            "7"}) {
    CHECK(std::string(CleanCell(seven)) == "7");
  }
  for (const char* same : {"007", "70", "7.000", "7.", "v7.0", "-.0", "7.50", "\xC3\xA0"}) {
    CHECK(std::string(CleanCell(same)) == same);
  }
}

TEST_CASE("only plain rows take the short cut") {
  const RowFormat format{';', 2, false, {1}, {0}, {}, {5}};
  CHECK(ParsePlainRows("-3;x\n4;\n", format).value().numbers == Floats{-3, 4});
  for (const char* text : {"1;x;\n", "1\n", "; \n", "1.234;x\n", "NA;x\n", "1;1.2E+17\n"}) {
    CHECK_FALSE(ParsePlainRows(text, format).has_value());
  }
}

}  // namespace
}  // namespace tf_ps::parsers
