#include "cc/table/table.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <thread>
#include <unordered_map>

#include "cc/table/publishing.h"
#include "cc/table/records.h"
#include "cc/table/retention.h"
#include "cc/table/tiering/spilling.h"
#include "tests/cc/pieces.h"

namespace tf_ps {
namespace {

using Keys = std::vector<uint64_t>;

Settings Counting(size_t dim) {
  Settings settings;
  settings.dim = dim;
  settings.wide = true;
  return settings;
}

Keys Range(uint64_t first, size_t count) {
  Keys keys(count);
  std::iota(keys.begin(), keys.end(), first);
  return keys;
}

// Adds one to every weight and to the show.
void AddOne(Table& table, const Keys& keys, uint64_t generation = 0) {
  const std::vector<float> gradients(keys.size() * table.settings().width(), -1);
  std::vector<float> counts(2 * keys.size());
  for (size_t i = 0; i < keys.size(); ++i) counts[2 * i] = 1;
  table.Push({{generation, 1, 1, 1}, keys.size(), keys.data(), gradients.data(), counts.data()});
}

std::vector<float> Read(const Table& table, const Keys& keys) {
  std::vector<float> rows(keys.size() * table.settings().width());
  table.Pull(keys.data(), keys.size(), {}, rows.data());
  return rows;
}

TEST_CASE("random pushes, repeats, erasures and sweeps agree with a map") {
  const RowsInPiece piece = EachSizeOfPiece();
  Settings settings = Counting(2);
  settings.admission = {Admission::Kind::kCount, 2};
  settings.retention.min_score = 0.15;
  Table table("t", settings);
  std::unordered_map<uint64_t, int> shows;
  std::mt19937_64 random(1);
  const Keys all = Range(0, 60000);
  for (int round = 1; round <= 40; ++round) {
    Keys keys(6000);
    for (uint64_t& key : keys) key = random() % all.size();
    if (round % 3 == 0) {
      EraseKeys(table, keys.data(), keys.size());
      for (uint64_t key : keys) shows.erase(key);
    } else if (round % 10 == 0) {
      Shrink(table);
      for (uint64_t key : all) shows[key] < 2 && shows.erase(key);
    } else {
      AddOne(table, keys);
      for (uint64_t key : keys) ++shows[key];
    }
    REQUIRE(Measure(table, false).rows == shows.size());
  }
  std::vector<float> expected(3 * all.size());
  for (const auto& [key, count] : shows) std::fill_n(&expected[3 * key], 3, count - 1);
  CHECK(Read(table, all) == expected);
}

TEST_CASE("entries with one tag and one home stay apart, and overflow past the last bucket") {
  PagePool pool(64);
  KeyIndex index(pool, 1);
  index.Reset(64);
  const uint64_t hash = ~uint64_t{0};
  for (uint32_t ref = 0; ref < 500; ++ref) index.Insert(hash, ref);
  auto find = [&](uint32_t wanted) {
    return index.Find(hash, [&](uint32_t ref) { return ref == wanted; });
  };
  index.Erase(find(3));
  for (uint32_t ref = 0; ref <= 500; ++ref)
    REQUIRE((find(ref) != nullptr) == (ref != 3 && ref < 500));
  size_t seen = 0;
  index.Scan(~0u, ~0u, [&](uint32_t) { ++seen; });
  CHECK(seen == 499);
}

TEST_CASE("two tables scan their keys in unrelated orders, or a copy would take quadratic time") {
  Keys starts[2];
  for (Keys& start : starts) {
    Table table("t", Counting(1));
    AddOne(table, Range(0, 640000));
    Scan(*table.view().rows, 0, 1u << 28, 1 << 20, [&](Row& row) { start.push_back(+row.key); });
    std::sort(start.begin(), start.end());
  }
  Keys both;
  std::set_intersection(starts[0].begin(), starts[0].end(), starts[1].begin(), starts[1].end(),
                        std::back_inserter(both));
  CHECK(both.size() < starts[0].size() / 4);
}

TEST_CASE("a scan sees each key once while the table grows and is swept") {
  const RowsInPiece piece = EachSizeOfPiece();
  Table table("t", Counting(1));
  AddOne(table, Range(0, 20000));
  std::multiset<uint64_t> seen;
  uint64_t added = 20000;
  for (uint64_t cursor = 0; cursor < kEndOfScan; added += 500) {
    cursor = Scan(*table.view().rows, cursor, kEndOfScan, 400, [&](Row& row) {
      if (row.key < 20000) seen.insert(uint64_t{row.key});
    });
    AddOne(table, Range(added, 500));
    if (added % 10000 == 0) Shrink(table);
  }
  CHECK(Keys(seen.begin(), seen.end()) == Range(0, 20000));
}

TEST_CASE("pulls, pushes, shrinks and exports at once lose nothing and tear no row") {
  const RowsInPiece piece = EachSizeOfPiece();
  Table table("t", Counting(16));
  const Keys keys = Range(1, 5000);
  std::atomic<int> torn = 0;
  auto repeat = [](auto work) {
    return std::thread([work] {
      for (int i = 0; i < 10; ++i) work();
    });
  };
  std::thread threads[] = {
      repeat([&] { AddOne(table, keys); }),
      repeat([&] { AddOne(table, keys); }),
      repeat([&] { Shrink(table, true), table.SetPolicy(Counting(16)); }),
      repeat([&] {
        const std::vector<float> rows = Read(table, keys);
        for (size_t i = 0; i < rows.size(); ++i) torn += rows[i] != rows[i - i % 17];
      }),
      repeat([&] {
        Keys withdrawn = BeginExport(table);
        Scan(*table.view().rows, 0, kEndOfScan, 1 << 20, [&](Row& row) {
          Selects({Selection::Kind::kDelta}, {}, row, withdrawn);
          torn += CountsIn(row).show != *row.At<float>(sizeof(Row) + sizeof(Counts));
        });
        CommitExport(table);
      }),
  };
  for (std::thread& thread : threads) thread.join();
  CHECK(torn == 0);
  CHECK(Read(table, keys) == std::vector<float>(17 * keys.size(), 20));
}

TEST_CASE("rows that go to the disk and back beside all else count every push once") {
  const RowsInPiece piece = EachSizeOfPiece();
  const auto owner = std::make_unique<Table>("t", Counting(16));
  Table& table = *owner;
  Settings evicting = Counting(16);
  evicting.retention.max_unseen_days = 1000;
  table.SetPolicy(evicting);
  const Keys keys = Range(1, 5000);
  std::atomic<int> torn = 0;
  auto repeat = [](auto work) {
    return std::thread([work] {
      for (int i = 0; i < 10; ++i) work(i);
    });
  };
  const std::string directory = std::filesystem::temp_directory_path();
  std::thread threads[] = {
      repeat([&](int) { AddOne(table, keys); }),
      repeat([&](int) { AddOne(table, keys); }),
      repeat([&](int i) {
        table.SetTiering({uint64_t(i % 3 + 1) * 20'000, directory});
        PrepareShrink(table, {}, true), Shrink(table, true);
        EraseDeadRows(*table.view().rows);
      }),
      repeat([&](int) {
        const std::vector<float> rows = Read(table, keys);
        for (size_t i = 0; i < rows.size(); ++i) torn += rows[i] != rows[i - i % 17];
      }),
      repeat([&](int) {
        Keys withdrawn = BeginExport(table);
        Scan(*table.view().rows, 0, kEndOfScan, 1 << 20, [&](Row& row) {
          Selects({Selection::Kind::kDelta}, {}, row, withdrawn);
          torn += CountsIn(row).show != *row.At<float>(sizeof(Row) + sizeof(Counts));
        });
        CommitExport(table);
      }),
  };
  for (std::thread& thread : threads) thread.join();
  CHECK(torn == 0);
  CHECK(Read(table, keys) == std::vector<float>(17 * keys.size(), 20));
  CHECK(Measure(table, false).rows_on_disk > 4000);
}

TEST_CASE("the index of cold rows holds what a map does, also where positions pile up") {
  std::mt19937_64 random(0);
  ColdIndex index(*std::pmr::new_delete_resource());
  std::map<ColdIndex::Entry, uint8_t> expected;
  for (uint32_t step = 0; step < 20'000; ++step) {
    const uint32_t position = step % 50 ? random() : step % 100 ? 0 : ~0u - random() % 3;
    const auto near = expected.lower_bound(ColdIndex::EntryOf(position, 0));
    if (random() % 10 < (step < 12'000 ? 2 : 9) && near != expected.end()) {
      REQUIRE(*index.MarksOf(near->first) == near->second);
      index.Erase(index.MarksOf(near->first)), index.Trim();
      REQUIRE(!index.MarksOf(near->first));
      expected.erase(near);
    } else {
      index.Reserve(index.size() + 1);
      index.Insert(ColdIndex::EntryOf(position, step), step);
      expected[ColdIndex::EntryOf(position, step)] = step;
    }
    if (step % 500) continue;
    std::map<ColdIndex::Entry, uint8_t> found;
    for (const auto& [first, last] : {std::pair{0u, position / 2}, {position / 2 + 1, ~0u}}) {
      index.ForEach(first, last, [&](auto entry, uint8_t marks) {
        REQUIRE(found.emplace(entry, marks).second);
      });
    }
    REQUIRE(found == expected);
  }
}

TEST_CASE("a push from an earlier generation is refused") {
  Table table("t", Counting(1));
  table.Reset(1, false);
  CHECK_THROWS_AS(AddOne(table, {1}, 0), Error);
  CHECK(Measure(table, false).rows == 0);
}

TEST_CASE("every finite 16-bit value survives a round trip, whatever the noise") {
  int changed = 0;
  for (uint32_t half = 0; half < 0x10000; ++half) {
    for (const uint32_t noise : {0u, kNearest, 0xFFFFu}) {
      if ((half & 0x7C00) != 0x7C00) changed += ToFloat16(FromFloat16(half), noise) != half;
      if ((half & 0x7F80) != 0x7F80) changed += ToBfloat16(FromBfloat16(half), noise) != half;
    }
  }
  CHECK(changed == 0);
  CHECK(FromFloat16(0x3C00) == 1);
  CHECK(FromFloat16(1) == 0x1p-24f);
  CHECK(FromFloat16(ToFloat16(-1e9, 0xFFFF)) == -65504);
}

TEST_CASE("stochastic rounding keeps the mean") {
  for (const float value : {1.00123f, -0.3f, 3e-6f, 1e-8f}) {
    double float16 = 0, bfloat16 = 0;
    for (uint32_t noise = 0; noise < 0x10000; ++noise) {
      float16 += FromFloat16(ToFloat16(value, noise));
      bfloat16 += FromBfloat16(ToBfloat16(value, noise));
    }
    CHECK(std::abs(float16 / 0x10000 - value) <= 1e-12);
    CHECK(bfloat16 / 0x10000 == value);
  }
}

}  // namespace
}  // namespace tf_ps
