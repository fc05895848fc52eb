#include "cc/serving/serving_rows.h"

#include <doctest/doctest.h>

#include <future>
#include <map>
#include <numeric>
#include <random>

namespace tf_ps::serving {
namespace {

using Twin = std::map<uint64_t, std::vector<float>>;

// The largest error of a value, as a share of its row's largest.
double WorstError(const ServingRows& rows, const RowFormat& format, const Twin& twin,
                  const std::vector<uint64_t>& keys) {
  const size_t stride = format.value_count();
  std::vector<float> found(keys.size() * stride, -1);
  rows.Pull(keys.data(), keys.size(), {false, format.counts}, found.data());
  double worst = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto right = twin.count(keys[i]) ? twin.at(keys[i]) : std::vector<float>(stride);
    double largest = 1e-30;
    for (const float value : right) largest = std::max<double>(largest, std::abs(value));
    for (size_t j = 0; j < stride; ++j) {
      worst = std::max(worst, std::abs(found[i * stride + j] - right[j]) / largest);
    }
  }
  return worst;
}

TEST_CASE("a release is its parent and its changes, and the parent reads as before meanwhile") {
  for (const RowFormat format : {RowFormat{3, true, true, false}, RowFormat{5, false, false, false},
                                 RowFormat{16, true, false, true}}) {
    std::mt19937_64 random(format.dim);
    std::vector<uint64_t> keys(12'000);
    std::iota(keys.begin(), keys.end(), -100);
    const double allowed = format.int8 ? 0.501 / 127 : 0;
    std::shared_ptr<const ServingRows> rows;
    Twin twin;
    for (int release = 0; release < 6; ++release) {
      auto reading = std::async(std::launch::async, [&, rows, twin] {
        return rows ? WorstError(*rows, format, twin, keys) : 0;
      });
      ServingRows::Builder builder(format, rows, {});
      for (int change = 0; change < (release ? 400 : 20'000); ++change) {
        const uint64_t key = keys[random() % keys.size()];
        std::vector<float>& row = twin[key] = std::vector<float>(format.value_count());
        const int kind = random() % 4;  // deleted, narrow, or else full
        const size_t filled = kind == 0 ? 0 : row.size() - (kind == 1) * format.dim;
        for (size_t i = 0; i < filled; ++i) row[i] = std::normal_distribution<float>()(random);
        builder.Add(&key, 1, kind ? row.data() : nullptr);
      }
      rows = builder.Finish();
      CHECK(reading.get() <= allowed);
      CHECK(WorstError(*rows, format, twin, keys) <= allowed);
    }
  }
}

TEST_CASE("rows that no release carries decay with the table's clock") {
  const RowFormat format{1, true, false, false};
  const uint64_t keys[] = {1, 2};
  const float values[] = {8, 8};
  ServingRows::Builder first(format, nullptr, {1, 1});
  first.Add(keys, 1, values);
  ServingRows::Builder second(format, first.Finish(), {2, 4});
  second.Add(keys + 1, 1, values);
  std::vector<float> found(4);
  second.Finish()->Pull(keys, 2, {}, found.data());
  CHECK(found == std::vector<float>{4, 1, 8, 8});
}

TEST_CASE("serving rows refuse what is not finite, training, and counts that they lack") {
  ServingRows::Builder builder({1, false, false, true}, nullptr, {});
  const auto rows = ServingRows::Builder(builder.format(), nullptr, {}).Finish();
  const uint64_t key = 1;
  float values[3] = {NAN};
  CHECK_THROWS(builder.Add(&key, 1, values));
  CHECK_THROWS(rows->Pull(&key, 1, {true, false}, values));
  CHECK_THROWS(rows->Pull(&key, 1, {false, true}, values));
}

}  // namespace
}  // namespace tf_ps::serving
