// Seeded fuzzing for the sanitizers. TF_PS_FUZZ_ROUNDS makes the run longer.
#include <doctest/doctest.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>

#include "cc/base/crc32c.h"
#include "cc/parsers/cell_text.h"
#include "cc/parsers/numbers.h"
#include "cc/parsers/plain_rows.h"
#include "cc/parsers/slot_parser.h"
#include "cc/parsers/tfrecord.h"

namespace tf_ps::parsers {
namespace {

int Rounds() {
  const char* given = std::getenv("TF_PS_FUZZ_ROUNDS");
  return given ? std::atoi(given) : 10000;
}

class Mutator {
 public:
  // In a block of exactly its size, so that AddressSanitizer sees a read beyond the end.
  std::string_view Damage(std::string text) {
    static const std::string kPieces[] = {" ",
                                          "\t",
                                          "\n",
                                          "\r",
                                          ":",
                                          "#",
                                          "-",
                                          "+",
                                          ".",
                                          ",",
                                          "0",
                                          "1",
                                          "e",
                                          ".0",
                                          "nan",
                                          "inf",
                                          "E+17",
                                          "qid:",
                                          "\xC2\xA0",
                                          "4294967296",
                                          "18446744073709551615",
                                          std::string(130, '9')};
    for (int edits = Below(4); edits > 0; --edits) {
      const size_t at = Below(text.size() + 1);
      switch (Below(5)) {
        case 0:
          text.insert(at, kPieces[Below(std::size(kPieces))]);
          break;
        case 1:
          text.insert(at, 1, static_cast<char>(Below(256)));
          break;
        case 2:
          text.insert(at, text.substr(Below(text.size() + 1), Below(30)));
          break;
        case 3:
          text.erase(at, Below(6));
          break;
        default:
          text.resize(at);
      }
    }
    block_ = std::vector<char>(text.begin(), text.end());
    return {block_.data(), block_.size()};
  }
  size_t Below(size_t limit) { return random_() % limit; }

 private:
  std::mt19937_64 random_{1};
  std::vector<char> block_;
};

bool SpansAreInside(const std::vector<int32_t>& spans, std::string_view text) {
  return std::is_sorted(spans.begin(), spans.end()) &&
         (spans.empty() || (spans.front() >= 0 && size_t(spans.back()) <= text.size()));
}

size_t Sum(const std::vector<int32_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), size_t{0});
}

TEST_CASE("fuzz: damaged slot text gives whole examples or problems") {
  const std::vector<Field> fields = {{"y", Kind::kText, 1},
                                     {"a_long_name", Kind::kIds, 4},
                                     {"v", Kind::kDense, 2},
                                     {"f", Kind::kFloats, 3},
                                     {"u", Kind::kUnused, 1}};
  const std::string lines[] = {
      "1 1 2 901 18446744073709551615 2 0.5 -1e3 1 .25 1 x\n",
      "y:1 a_long_name:901 v:0.5 v:2 f:1.5 a_long_name:-7 u:x new:1\n",
      "1 901:a_long_name 0.5:v 2:v 1.5:f x:u\n", "+1 qid:3 0:1 901:0.5 12345678901:2 # note\n",
      "1 a_long_name:0:1 v:3:0.5 v:4:2 a_long_name:901:0.5 f:5:1 new:6:1\n"};
  Mutator mutator;
  size_t examples = 0, problems = 0;
  for (int round = 0; round < Rounds(); ++round) {
    const int syntax = round % 5;
    const std::string_view text =
        mutator.Damage(lines[syntax] + lines[syntax] + lines[mutator.Below(5)]);
    const Parsed parsed = ParseSlots(text, Syntax(syntax), fields, 0);
    const size_t rows = parsed.lines.size();
    CAPTURE(round);
    REQUIRE(parsed.bytes_read == text.size());
    REQUIRE((parsed.id_counts.size() == rows && parsed.float_counts.size() == rows));
    REQUIRE((parsed.dense.size() == 2 * rows && parsed.text_spans.size() == 2 * rows));
    REQUIRE(Sum(parsed.id_counts) == parsed.ids.size());
    REQUIRE(Sum(parsed.float_counts) == parsed.floats.size());
    REQUIRE(parsed.id_weights.size() ==
            (Syntax(syntax) >= Syntax::kLibsvm ? parsed.ids.size() : 0));
    REQUIRE(std::count(parsed.ids.begin(), parsed.ids.end(), uint64_t{0}) == 0);
    REQUIRE(SpansAreInside(parsed.text_spans, text));
    examples += rows;
    problems += parsed.problems.size();
  }
  CHECK(std::min(examples, problems) > size_t(Rounds()) / 2);
}

TEST_CASE("fuzz: plain rows are split as a simple loop splits them") {
  const RowFormat format{',', 4, true, {3, 1}, {2}, {0}, {11, 12}};
  const std::string row = "1," + std::string(55, 'x') + ",-2.5,68fd1e64\n";
  Mutator mutator;
  int accepted = 0;
  for (int round = 0; round < Rounds(); ++round) {
    const std::string_view text = mutator.Damage(row + "0, 7.0,,True\n");
    const auto rows = ParsePlainRows(text, format);
    if (!rows) continue;
    ++accepted;
    std::vector<std::string> cells(1);
    for (char c : text)
      c == ',' || c == '\n' ? void(cells.emplace_back()) : cells.back().push_back(c);
    std::vector<uint64_t> keys(cells.size() / 4 * 2);
    for (size_t i = 0; i < keys.size(); ++i) {
      CellKey(cells[i / 2 * 4 + format.slots[i % 2]], format.salts[i % 2], keys[i]);
    }
    CAPTURE(round);
    REQUIRE(rows->keys == keys);
    REQUIRE(SpansAreInside(rows->text_spans, text));
  }
  CHECK(accepted > Rounds() / 4);
}

std::string WithChecksum(std::string bytes) {
  const uint32_t crc = Crc32c(bytes), masked = (crc >> 15 | crc << 17) + 0xA282EAD8;
  return bytes.append(reinterpret_cast<const char*>(&masked), sizeof masked);
}

TEST_CASE("a checksum of many bytes at once is that of one byte after another") {
  std::string bytes;
  for (uint32_t crc = 7; bytes.size() < 10'000;) {
    bytes.push_back(char(bytes.size() * bytes.size() >> 5));
    crc = Crc32c(std::string_view(&bytes.back(), 1), crc);
    REQUIRE(Crc32c(bytes, 7) == crc);
  }
}

TEST_CASE("fuzz: a damaged TFRecord is never taken for a whole one") {
  CHECK(Crc32c("123456789") == 0xE3069283);
  const std::string data = "the bytes of one example";
  auto head = [](uint64_t length) { return WithChecksum({reinterpret_cast<char*>(&length), 8}); };
  const std::string record = head(data.size()) + WithChecksum(data);
  Mutator mutator;
  size_t whole = 0, damaged = 0;
  for (int round = 0; round < Rounds(); ++round) {
    const auto bytes = mutator.Damage(record + record + head(SIZE_MAX >> mutator.Below(64)));
    const Frames frames = FindFrames(bytes);
    CAPTURE(round);
    REQUIRE((SpansAreInside(frames.spans, bytes) && frames.bytes_read <= bytes.size()));
    for (size_t i = 0; i < frames.spans.size(); i += 2) {
      if (std::count(frames.damaged.begin(), frames.damaged.end(), i / 2)) continue;
      REQUIRE(bytes.substr(frames.spans[i], frames.spans[i + 1] - frames.spans[i]) == data);
      ++whole;
    }
    damaged += frames.damaged.size();
  }
  CHECK(std::min(whole, damaged) > size_t(Rounds()) / 10);
}

TEST_CASE("fuzz: short decimals are rounded as strtof rounds them") {
  Mutator mutator;
  int accepted = 0;
  for (int round = 0; round < Rounds(); ++round) {
    std::string number = std::to_string(mutator.Below(100'000'000) >> mutator.Below(24));
    number.insert(mutator.Below(number.size() + 1), mutator.Below(2), '.');
    const std::string token(mutator.Damage(number));
    float ours;
    if (!ParseShortDecimal(token, ours)) continue;
    ++accepted;
    char* end;
    CAPTURE(token);
    REQUIRE(ours == std::strtof(token.c_str(), &end));
    REQUIRE(end == token.c_str() + token.size());
  }
  CHECK(accepted > Rounds() / 5);
}

TEST_CASE("fuzz: whole numbers are read as the standard library reads them") {
  Mutator mutator;
  for (int round = 0; round < Rounds(); ++round) {
    const auto token = mutator.Damage(std::to_string(mutator.Below(SIZE_MAX) >> mutator.Below(64)));
    uint64_t ours = 0, theirs = 0;
    const auto [end, error] = std::from_chars(token.data(), token.data() + token.size(), theirs);
    const bool valid = error == std::errc() && end == token.data() + token.size();
    CAPTURE(round);
    REQUIRE(ParseUnsigned(token, ours) == valid);
    if (valid) REQUIRE(ours == theirs);
    REQUIRE(CellKey(token, 0, ours) == CellKey(CleanCell(token), 0, theirs));
    REQUIRE(ours == theirs);
  }
}

}  // namespace
}  // namespace tf_ps::parsers
