#include <algorithm>
#include <filesystem>
#include <numeric>
#include <random>
#include <thread>

#include "cc/embedding/owned_update.h"
#include "cc/table/publishing.h"
#include "cc/table/records.h"
#include "cc/table/shard_snapshot.h"
#include "cc/table/tiering/spilling.h"
#include "tests/cc/failing_allocation.h"
#include "tests/cc/pieces.h"

namespace tf_ps {
namespace {

using Keys = std::vector<uint64_t>;
constexpr size_t kAtOnce = 1 << 30;

Keys Sorted(Keys keys) {
  std::sort(keys.begin(), keys.end());
  return keys;
}

// Of two shards, which are then large while the table is small.
Keys Crowded(size_t count) {
  Keys keys;
  for (uint64_t key = 0; keys.size() < count; ++key) {
    if (ShardOf(Mix(key)) % 32 == 5) keys.push_back(key);
  }
  return keys;
}

Keys OfShardFive(Keys keys) {
  auto is_elsewhere = [](uint64_t key) { return ShardOf(Mix(key)) != 5; };
  keys.erase(std::remove_if(keys.begin(), keys.end(), is_elsewhere), keys.end());
  return keys;
}

void Show(Table& table, const Keys& keys, uint64_t step, Halvings halvings = {}) {
  OwnedUpdate update;
  update.header = {0, step, 0.5, 0.5, halvings};
  update.keys.assign(keys.begin(), keys.end());
  for (const uint64_t key : keys) {
    update.counts.push_back(2 * Unit(Mix(key + step)));
    update.counts.push_back(0);
    update.gradients.insert(update.gradients.end(), table.width(), Unit(Mix(key)));
  }
  table.Push(update.view());
}

std::string Read(const Table& table, const Keys& keys) {
  return ReadRecords(table, keys.data(), keys.size(), {true, true});
}

std::string BytesOf(const Keys& keys) {
  return {reinterpret_cast<const char*>(keys.data()), 8 * keys.size()};
}

size_t ShardsWithUpkeep(const Table& table) {
  const auto& shards = table.view().rows->shards;
  return std::count_if(shards.begin(), shards.end(), [](auto& each) { return each.had_upkeep(); });
}

// One random call, and all that its caller sees.
std::string Call(Table& table, const Keys& all, uint64_t step, bool may_decay) {
  std::mt19937_64 random(step);
  Keys keys;
  const size_t count = random() % 50 ? 1 + random() % 60 : all.size() / 4;
  for (size_t i = 0; i < count; ++i) keys.push_back(all[random() % all.size()]);
  const uint64_t kind = random() % 100;
  if (kind < 55) return Show(table, keys, step, {0, may_decay * 0.01}), "";
  if (kind < 65) return Read(table, keys);
  if (kind < 73) {
    std::vector<float> rows(keys.size() * (2 + table.width()));
    table.Pull(keys.data(), keys.size(), {false, true}, rows.data());
    return {reinterpret_cast<const char*>(rows.data()), 4 * rows.size()};
  }
  if (kind < 77) return std::to_string(EraseKeys(table, keys.data(), keys.size()));
  if (kind < 86) {
    const Table::View now = table.view();
    const uint64_t first = (uint64_t{5} << 32) + random() % (1u << 31);
    Keys taken, withdrawn;
    Scan(*now.rows, first, first + (1 << 30), 1 << 20, [&](Row& row) {
      const Selection delta{Selection::Kind::kDelta, 0.05};
      if (Selects(delta, now.config->settings, row, withdrawn)) taken.push_back(uint64_t{row.key});
    });
    return BytesOf(Sorted(taken)) + BytesOf(Sorted(withdrawn));
  }
  if (kind < 90) return CommitExport(table), "";
  if (kind < 92) return BytesOf(Sorted(BeginExport(table)));
  if (kind < 95) return BeginShrink(table, {}, true, false), "";
  if (kind < 97) {
    // A budget would count the rows that an unfinished shrink has yet to evict.
    if (table.settings().retention.max_bytes == Retention().max_bytes) {
      return BeginShrink(table, {}, false, true), "";
    }
    return std::to_string(Shrink(table));
  }
  if (kind < 98) return std::to_string(FinishShrink(table, {}));
  if (kind < 99) return BytesOf(PendingDeletions(table));
  const Stats stats = Measure(table, true);
  const uint64_t in_slots = stats.rows ? stats.rows_by_slot.at(-1) : 0;
  return BytesOf({stats.rows, in_slots, stats.full_rows, stats.evicted_for_memory});
}

TEST_CASE("no call can tell whether upkeep is done at once or in pieces") {
  const Keys all = Crowded(4000);
  for (uint64_t seed = 0; seed < 10; ++seed) {
    Settings settings;
    settings.dim = 3, settings.wide = true;
    settings.admission = {Admission::Kind::kCount, 2};
    settings.retention.decay = 0.8, settings.retention.min_score = 0.05;
    settings.retention.max_unseen_days = 6;
    if (seed % 2) settings.retention.max_bytes = 60'000;
    const auto whole = std::make_unique<Table>("t", settings, seed);
    const auto pieces = std::make_unique<Table>("t", settings, seed);
    if (seed >= 6) pieces->SetTiering({64 * 20'000 / 32, std::filesystem::temp_directory_path()});

    size_t amid_upkeep = 0;
    for (uint64_t step = 1000 * seed; step < 1000 * seed + 800; ++step) {
      auto call = [&](Table& table, size_t rows) {
        const RowsInPiece piece(rows);
        return Call(table, all, step, step % 1000 > 600);
      };
      amid_upkeep += ShardsWithUpkeep(*pieces) > 0;
      CAPTURE(step);
      REQUIRE(call(*pieces, 4 << seed % 4) == call(*whole, kAtOnce));
    }
    CHECK(amid_upkeep > 200);
    CHECK(Read(*pieces, all) == Read(*whole, all));
    CHECK(MeasureSettled(*pieces).rows == Measure(*whole, false).rows);
    CHECK((Measure(*whole, false).evicted_for_memory > 0) == seed % 2);
  }
}

std::unique_ptr<Table> MostlyOnDisk(const Keys& keys) {
  Settings settings;
  settings.dim = 3, settings.retention.min_score = 0.1;
  auto table = std::make_unique<Table>("t", settings);
  table->SetTiering({10'000, std::filesystem::temp_directory_path()});
  for (auto at = keys.begin(); at != keys.end(); at += 1000) Show(*table, Keys(at, at + 1000), 1);
  REQUIRE(Measure(*table, false).rows_on_disk > 0.9 * keys.size());
  return table;
}

TEST_CASE("cold rows that a shrink has yet to evict do not come back, nor count as damaged") {
  const Keys keys = Crowded(20'000);
  const auto whole = MostlyOnDisk(keys), pieces = MostlyOnDisk(keys);
  const uint64_t evicted = Shrink(*whole);
  const RowsInPiece piece(1);
  BeginShrink(*pieces, {}, false, true);
  for (uint64_t step = 2; step < 12; ++step) {
    const Keys some(&keys[1000 * step], &keys[1000 * step + 900]);
    Show(*whole, some, step), Show(*pieces, some, step);
    Reclaim(*pieces->view().rows, -1);
    pieces->view().rows->ForEachShard({5, 6}, [](Shard& shard) {
      for (const SegmentPtr& segment : shard.cold()->segments()) REQUIRE(!segment->is_damaged);
    });
  }
  CHECK(Read(*pieces, keys) == Read(*whole, keys));
  CHECK(FinishShrink(*pieces, {}) == evicted);
  CHECK(evicted > keys.size() / 3);
  CHECK(Measure(*pieces, true).show == doctest::Approx(Measure(*whole, true).show));
  CHECK_NOTHROW(EraseDeadRows(*pieces->view().rows));
}

TEST_CASE("a snapshot has the cold rows of its beginning, whatever pushes do to them since") {
  const Keys keys = Crowded(20'000);
  const auto table = MostlyOnDisk(keys), copy = std::make_unique<Table>("t", table->settings());
  const std::string before = Read(*table, keys);
  const RowsInPiece piece(1);
  ShardSnapshot snapshots[] = {{table->view(), 5}, {table->view(), 37}};
  Show(*table, Keys(&keys[0], &keys[5000]), 2);
  std::thread pushes([&] {
    for (size_t at = 5000; at < 15'000; at += 50) Show(*table, Keys(&keys[at], &keys[at + 50]), 3);
  });
  for (const size_t i : {0, 1}) {
    while (!snapshots[i].done()) {
      const std::string rows = NextPiece(snapshots[i], 10'000);
      ReadShardSnapshot(copy->view(), 5 + 32 * i, rows, 1, !snapshots[i].done());
    }
  }
  pushes.join();
  CHECK(Read(*copy, keys) == before);
}

TEST_CASE("an eviction amid a snapshot gives its memory back, and does not show in it") {
  Settings settings;
  settings.dim = 3;
  const auto table = std::make_unique<Table>("t", settings),
             copy = std::make_unique<Table>("t", settings);
  const Keys keys = OfShardFive(Crowded(20'000));
  Show(*table, keys, 1);
  const std::string before = Read(*table, keys);
  const uint64_t allocated = MeasureSettled(*table).allocated_bytes;
  ShardSnapshot snapshot(table->view(), 5);
  settings.retention.max_bytes = before.size() / 10;
  table->SetPolicy(settings);
  EnforceBudget(table->view());
  CHECK(MeasureSettled(*table).allocated_bytes < allocated / 2);
  ReadShardSnapshot(copy->view(), 5, NextPiece(snapshot), 1, false);
  CHECK(Read(*copy, keys) == before);
}

TEST_CASE("a sweep that runs out of memory anywhere goes on to the same end, and snapshot") {
  Settings settings;
  settings.dim = 3, settings.retention.decay = 0.5, settings.retention.min_score = 0.5;
  const RowsInPiece piece(64);
  const Keys keys = OfShardFive(Crowded(1200));
  bool changes_rows = false, failed = false;
  SUBCASE("an eviction") {}
  SUBCASE("a shrink") { changes_rows = true; }

  auto outcome = [&](size_t allocations) {
    const auto table = std::make_unique<Table>("t", settings),
               copy = std::make_unique<Table>("t", settings);
    Show(*table, keys, 1);
    const Table::View now = table->view();
    Shard& shard = now.rows->shards[5];
    shard.ForEach([](Row& row) { row.marks |= kPublished; });
    ShardSnapshot snapshot(now, 5);
    if (changes_rows) {
      BeginShrink(*table, {}, false, true);
    } else {
      std::lock_guard lock(shard);
      shard.BeginSweep([](const Row& row) { return row.key % 2; }, &shard.evicted_by_last_shrink);
    }
    failed = FailsAfter(allocations, [&] {
      std::lock_guard lock(shard);
      for (size_t i = 0; i < 40; ++i) shard.Settle(keys[7 * i]);
      while (shard.AdvanceUpkeep(64)) continue;
    });
    const uint64_t evicted = FinishShrink(*table, {});
    REQUIRE(evicted > keys.size() / 3);
    ReadShardSnapshot(copy->view(), 5, NextPiece(snapshot), 1, false);
    return BytesOf({evicted}) + BytesOf(Sorted(PendingDeletions(*table))) + Read(*table, keys) +
           Read(*copy, keys);
  };
  const std::string undisturbed = outcome(~size_t{0});
  size_t allocations = 0;
  do {
    CAPTURE(allocations);
    REQUIRE((outcome(allocations++) == undisturbed));
  } while (failed);
  CHECK(allocations > 5);
}

TEST_CASE("calls that run out of memory anywhere harm no row, no deletion and no snapshot") {
  Settings settings;
  settings.dim = 3, settings.admission = {Admission::Kind::kScore, 0.1};
  const RowsInPiece piece(16);
  const Keys keys = OfShardFive(Crowded(3000));
  const Keys erased(keys.begin(), keys.begin() + 50), known(keys.begin(), keys.begin() + 100);
  const Keys pushed(keys.begin() + 50, keys.end());
  auto filled = [&] {
    auto table = std::make_unique<Table>("t", settings);
    Show(*table, known, 1);
    table->view().rows->shards[5].ForEach([](Row& row) { row.marks |= kPublished; });
    return table;
  };
  const auto before = filled(), after = filled();
  Show(*after, pushed, 2);
  REQUIRE(Measure(*before, false).full_rows < known.size());

  size_t allocations = 0;
  for (bool failed = true; failed; ++allocations) {
    CAPTURE(allocations);
    const auto table = filled(), copy = std::make_unique<Table>("t", settings);
    ShardSnapshot snapshot(table->view(), 5);
    failed = FailsAfter(allocations, [&] {
      EraseKeys(*table, erased.data(), erased.size());
      Show(*table, pushed, 2);
    });
    EraseKeys(*table, erased.data(), erased.size());
    REQUIRE(Sorted(PendingDeletions(*table)) == erased);

    Keys left;
    size_t rows = 0;
    for (const uint64_t key : pushed) {
      const std::string row = Read(*table, {key});
      rows += !row.empty();
      if (row == Read(*after, {key})) continue;
      REQUIRE((row == Read(*before, {key})));
      left.push_back(key);
    }
    REQUIRE(Measure(*table, false).rows == rows);
    Show(*table, left, 2);
    REQUIRE((Read(*table, pushed) == Read(*after, pushed)));
    ReadShardSnapshot(copy->view(), 5, NextPiece(snapshot), 1, false);
    REQUIRE((Read(*copy, keys) == Read(*before, keys)));
  }
  CHECK(allocations > 50);
}

TEST_CASE("a shrink begins without reading rows, and gives all of their memory back in the end") {
  Settings settings;
  settings.dim = 8, settings.retention.min_score = 1;
  const auto table = std::make_unique<Table>("t", settings);
  const RowsInPiece piece(100);
  const Keys keys = Crowded(60'000);
  Show(*table, keys, 1);
  BeginShrink(*table, {}, true, true);
  CHECK(Measure(*table, false).rows == keys.size());
  CHECK(Read(*table, {keys[0], keys[1]}).empty());
  CHECK(FinishShrink(*table, {}) == keys.size());
  CHECK(Measure(*table, false).allocated_bytes == 0);
}

TEST_CASE("an index that grows a few keys at a time, or very many at once, finds them all") {
  Settings settings;
  settings.dim = 1;
  const auto table = std::make_unique<Table>("t", settings);
  const RowsInPiece piece(256);
  const Keys keys = Crowded(120'000);
  size_t amid_upkeep = 0;
  for (size_t at = 0, count; at < keys.size(); at += count) {
    const bool outruns = ShardsWithUpkeep(*table) && ++amid_upkeep % 100 == 0;
    count = std::min<size_t>(outruns ? 20'000 : 20, keys.size() - at);
    Show(*table, Keys(&keys[at], &keys[at] + count), 1);
  }
  CHECK(amid_upkeep > 100);
  const size_t bytes = RecordBytes(*table->view().config, {true, true});
  CHECK(Read(*table, keys).size() == keys.size() * bytes);
  CHECK(MeasureSettled(*table).rows == keys.size());
}

TEST_CASE("the memory limit does not charge for an index again while it is being built") {
  Settings settings;
  settings.dim = 1;
  const auto table = std::make_unique<Table>("t", settings);
  const RowsInPiece piece(16);
  const Keys keys = Crowded(120'000);
  Show(*table, Keys(&keys[0], &keys[50'000]), 1);
  table->view().rows->FinishUpkeep();
  Shard& shard = table->view().rows->shards[5];
  for (size_t at = 50'000; !shard.had_upkeep(); ++at) Show(*table, {keys.at(at)}, 1);
  CHECK(shard.BytesToAdd(1, 0, 0) == 0);
}

TEST_CASE("a sample by tag frees the share that is wanted, and the lowest scores") {
  Settings settings;
  settings.dim = 1;
  const auto table = std::make_unique<Table>("t", settings);
  const Keys keys = Crowded(1'100'000);
  Show(*table, keys, 1);
  settings.retention.max_bytes = Measure(*table, false).row_bytes / 2;
  table->SetPolicy(settings);
  EnforceBudget(table->view());
  CHECK(Measure(*table, false).row_bytes <= settings.retention.max_bytes);
  const Stats kept = Measure(*table, true);
  // Shows were spread evenly from 0 to 2, and the top 45% are to stay.
  CHECK(double(kept.rows) / keys.size() == doctest::Approx(0.45).epsilon(0.02));
  CHECK(kept.show / kept.rows ==
        doctest::Approx(2 - double(kept.rows) / keys.size()).epsilon(0.001));
}

}  // namespace
}  // namespace tf_ps
