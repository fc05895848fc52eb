#include "cc/table/update/dense_decay.h"

#include <doctest/doctest.h>

#include <numeric>
#include <thread>

#include "cc/table/records.h"
#include "cc/table/retention.h"

namespace tf_ps {
namespace {

TEST_CASE("what remains after any number of halvings is a power of two") {
  CHECK(Remaining(0) == 1);
  CHECK(Remaining(3) == 0.125);
  double worst = 0;
  for (double halvings = 1e-12; halvings < 500; halvings *= 1.001) {
    worst = std::max(worst, std::abs(Remaining(halvings) / std::exp2(-halvings) - 1));
  }
  CHECK(worst < 5e-10);
  for (const double many : {512.0, 1e9, 1e18}) CHECK(float(3e38 * Remaining(many)) == 0);
}

TEST_CASE("rows of every size keep their weights while several threads begin to decay them") {
  for (const size_t dim : {1, 8, 16, 19}) {
    Settings settings;
    settings.dim = dim;
    settings.wide = true;
    settings.initializer.offset = settings.wide_initializer.offset = 1;
    settings.admission = {Admission::Kind::kScore, 0.35};  // rows move to their vector meanwhile
    const auto table = std::make_unique<Table>("t", settings);
    std::vector<uint64_t> keys(dim == 16 ? 40'000 : 2'000);
    std::iota(keys.begin(), keys.end(), 0);
    const std::vector<float> zeros(keys.size() * (1 + dim));
    std::vector<float> counts(2 * keys.size()), rows(zeros.size());
    for (size_t i = 0; i < keys.size(); ++i) counts[2 * i] = 1 + 3 * (i % 2);
    auto push = [&](Halvings halvings) {
      table->Push({{0, 0, 1, 1, halvings}, keys.size(), keys.data(), zeros.data(), counts.data()});
    };
    push({});
    const uint64_t bytes = Measure(*table, false).row_bytes;
    auto two_steps = [&] { push({1, 2}), push({1, 2}); };
    std::thread threads[] = {std::thread(two_steps), std::thread(two_steps)};
    table->Pull(keys.data(), keys.size(), {}, rows.data());
    for (std::thread& thread : threads) thread.join();

    CHECK(Measure(*table, false).row_bytes == bytes + keys.size() * (16 + 4 * dim / 2));
    EraseKeys(*table, keys.data(), keys.size() * 3 / 4);
    table->Pull(keys.data(), keys.size(), {}, rows.data());
    size_t wrong = 0;
    for (size_t i = rows.size() * 3 / 4; i < rows.size(); ++i) {
      wrong += rows[i] != (i % (1 + dim) ? 0x1p-8f : 0x1p-4f);
    }
    CHECK(wrong == 0);
  }
}

}  // namespace
}  // namespace tf_ps
