#include <doctest/doctest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <system_error>
#include <thread>

#include "cc/net/messages.h"
#include "cc/server/wal/log_file.h"
#include "cc/socket/descriptor.h"
#include "cc/table/memory_limit.h"
#include "cc/table/records.h"
#include "cc/table/retention.h"
#include "cc/table/shard_snapshot.h"
#include "tests/cc/pieces.h"

namespace tf_ps {
namespace {

constexpr size_t kDim = 3;

Settings Staged() {
  Settings settings;
  settings.dim = kDim;
  settings.admission = {Admission::Kind::kCount, 2};
  settings.retention.decay = 0.9;
  settings.retention.min_score = 0.085;
  return settings;
}

// On the heap: ThreadSanitizer takes a mutex on the stack for one that an earlier test had there.
std::unique_ptr<Table> NewTable(const Settings& settings = Staged()) {
  return std::make_unique<Table>("t", settings);
}

OwnedUpdate RandomUpdate(uint64_t seed, size_t count = 500) {
  std::mt19937_64 random(seed);
  OwnedUpdate update;
  update.header = {0, seed, 0.5, 0};
  for (size_t i = 0; i < count; ++i) {
    update.keys.push_back(10 * i + random() % 10);
    update.counts.push_back(1);
    update.counts.push_back(0);
    for (size_t j = 0; j < kDim; ++j) update.gradients.push_back(Unit(random()));
  }
  return update;
}

std::string SnapshotOf(const Table& table, size_t shard) {
  ShardSnapshot snapshot(table.view(), shard);
  return NextPiece(snapshot);
}

std::string Contents(const Table& table) {
  std::vector<uint64_t> keys(5000);
  std::iota(keys.begin(), keys.end(), 0);
  return ReadRecords(table, keys.data(), keys.size(), {true, true});
}

TEST_CASE(
    "shard snapshots taken amid pushes, shrinks, evictions, pulls and saves replay to the same "
    "rows") {
  const RowsInPiece piece = EachSizeOfPiece();
  Settings settings = Staged();
  settings.retention.max_bytes = 100'000;
  const auto first = NewTable(settings), second = NewTable(settings);
  Table &table = *first, &copy = *second;
  auto change = [](Table& changed, uint64_t position) {
    OwnedUpdate update = RandomUpdate(position);
    if (position > 25) update.header.halvings.vector = 0.01;  // rows get stamps amid the snapshot
    position % 10 ? changed.Push(update.view()) : void(Shrink(changed));
  };

  std::mutex write_lock;
  std::vector<std::vector<Eviction>> journal;
  std::atomic<bool> done = false;
  auto change_once = [&] {
    std::lock_guard lock(write_lock);
    change(table, journal.size() + 1);
    journal.push_back(TakeEvictions(table.view()));
  };
  auto until_done = [&](auto work) {
    return std::thread([&, work] {
      for (int i = 0; i < 200 && !done; ++i) work();
    });
  };
  std::thread threads[] = {
      until_done(change_once),
      until_done([&] {
        const OwnedUpdate wanted = RandomUpdate(0);
        std::vector<float> rows(wanted.gradients.size());
        table.Pull(wanted.keys.data(), wanted.keys.size(), {}, rows.data());
      }),
      until_done([&] {
        const Table::View now = table.view();
        std::string saved;
        Scan(*now.rows, 0, kEndOfScan, 1 << 20,
             [&](Row& row) { AppendRecord(now, row, {true, true}, saved); });
      }),
  };
  for (size_t shard = 0; shard < kShards; ++shard) {
    change_once();
    std::unique_lock lock(write_lock);
    ShardSnapshot snapshot(table.view(), shard);
    const uint64_t position = journal.size();
    lock.unlock();
    while (!snapshot.done()) {
      const std::string piece = NextPiece(snapshot, 1000);
      ReadShardSnapshot(copy.view(), shard, piece, position, !snapshot.done());
      change_once();
    }
  }
  done = true;
  for (std::thread& thread : threads) thread.join();

  for (size_t position = 1; position <= journal.size(); ++position) {
    copy.view().rows->replaying = position;
    change(copy, position);
    for (const Eviction& eviction : journal[position - 1]) Evict(copy.view(), eviction);
  }
  copy.view().rows->replaying = 0;
  CHECK(Measure(table, false).evicted_for_memory > 0);
  CHECK(MeasureSettled(copy).evicted_for_memory == MeasureSettled(table).evicted_for_memory);
  CHECK(Contents(copy) == Contents(table));
}

TEST_CASE(
    "a shard snapshot that is cut short or has a wrong count is refused and changes nothing") {
  const auto first = NewTable(), second = NewTable();
  Table &table = *first, &copy = *second;
  for (uint64_t seed = 0; seed < 4; ++seed) table.Push(RandomUpdate(seed).view());
  const std::string snapshot = SnapshotOf(table, 0);
  for (size_t size = 0; size < snapshot.size(); ++size) {
    REQUIRE_THROWS_AS(ReadShardSnapshot(copy.view(), 0, snapshot.substr(0, size), 1, false), Error);
  }
  for (size_t at = 0; at < 32; ++at) {
    std::string wrong = snapshot;
    wrong[at] ^= 0x40;
    REQUIRE_THROWS_AS(ReadShardSnapshot(copy.view(), 0, wrong, 1, false), Error);
  }
  CHECK_THROWS_AS(ReadShardSnapshot(copy.view(), 1, snapshot, 1, false), Error);
  CHECK_THROWS_AS(ReadShardSnapshot(copy.view(), kShards, snapshot, 1, false), Error);
  CHECK(Measure(copy, false).rows == 0);
}

TEST_CASE("the memory limit counts every table, and rows that go make room") {
  const uint64_t before = PagePool::held_by_all();
  const auto owner = NewTable();
  Table& table = *owner;
  SetMemoryLimit(before + 30'000);
  {
    const auto other = NewTable();
    other->Push(RandomUpdate(1).view());
    CHECK_THROWS_AS(table.Push(RandomUpdate(1).view()), Error);
    CHECK(Measure(table, false).rows == 0);
  }
  CHECK_NOTHROW(table.Push(RandomUpdate(1).view()));
  SetMemoryLimit(~uint64_t{0});
  table.Reset(1, false);
  CHECK(PagePool::held_by_all() == before);
}

TEST_CASE("100,000 mangled requests are read within their bounds, and a refusal changes no row") {
  const auto owner = NewTable();
  Table& table = *owner;
  const OwnedUpdate update = RandomUpdate(1, 4);
  const Piece all{0, update.keys.size(), {}};
  std::string valid(WritePushRequest({}, update.view(), kDim, all, nullptr), 0);
  WritePushRequest({}, update.view(), kDim, all, valid.data());
  std::string pull(WritePullRequest({}, {}, update.keys.data(), all, nullptr), 0);
  WritePullRequest({}, {}, update.keys.data(), all, pull.data());
  auto rows = [&] { return ReadRecords(table, update.keys.data(), update.keys.size(), {true}); };

  std::mt19937_64 random(1);
  int refused = 0, changed = 0;
  for (int i = 0; i < 100'000; ++i) {
    std::string text = i % 4 ? valid : pull;
    for (int n = random() % 3; n >= 0; --n) {
      text.replace(random() % text.size(), random() % 3, 1, static_cast<char>(random()));
    }
    // Of exactly its size, so that AddressSanitizer sees a read of one byte too many.
    const std::vector<char> bytes(text.begin(), text.end() - (i % 5 ? 0 : random() % text.size()));
    const std::string before = rows();
    try {
      if (i % 4) {
        ReceivedPush({bytes.data(), bytes.size()}).Apply(table, 1);
      } else {
        const ReceivedPull request({bytes.data(), bytes.size()});
        std::vector<char> response(request.ResponseSize(table));
        request.Respond(table, 1, response.data());
      }
    } catch (const Error&) {
      ++refused;
      changed += rows() != before;
    }
  }
  CHECK(refused > 50'000);
  CHECK(changed == 0);
}

TEST_CASE("after a flush has failed, no later one calls a change safe") {
  int ends[2];  // a pipe takes writes, and cannot be flushed
  REQUIRE(pipe(ends) == 0);
  const Descriptor reading(ends[0]), writing(ends[1]), file(memfd_create("journal", 0));
  LogFile log(/*synchronous=*/true);
  log.SwitchTo(writing, 0);
  log.Append({{"change"}});
  CHECK_THROWS_AS(log.Sync(1), std::system_error);
  REQUIRE(dup2(file, writing) == ends[1]);
  REQUIRE(fdatasync(writing) == 0);
  CHECK_THROWS_AS(log.Sync(1), std::system_error);
}

}  // namespace
}  // namespace tf_ps
