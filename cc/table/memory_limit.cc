#include "cc/table/memory_limit.h"

namespace tf_ps {
namespace {

constexpr uint64_t kNoLimit = ~uint64_t{0};

std::atomic<uint64_t> memory_limit{kNoLimit}, reserved{0};
std::shared_mutex growing;  // shared while there is room to spare

struct Growth {
  std::atomic<size_t> rows{0}, bytes{0};
};

void Measure(Rows& rows, const void* keys, size_t count, size_t stride,
             const Reservation::StageAfter& stage_after, Growth& growth) {
  rows.ForRunsOf(keys, count, stride, [&](Run run) {
    struct {
      size_t keys = 0, short_rows = 0, full_rows = 0;
    } added[kShards];
    auto count_growth = [&](const Probe& probe, uint64_t, const Row* row) {
      const std::optional<Stage> stage = stage_after(probe, row);
      const bool full = stage == Stage::kFull;
      if (!stage || (row && full == (row->stage == Stage::kFull))) return;
      added[probe.shard].keys += !row;
      ++(full ? added[probe.shard].full_rows : added[probe.shard].short_rows);
    };
    Walk(run, sizeof(Row), [](const Probe&) {}, count_growth);
    for (size_t i = 0; i < kShards; ++i) {
      const auto [new_keys, short_rows, full_rows] = added[i];
      if (short_rows + full_rows == 0) continue;
      growth.rows += short_rows + full_rows;
      growth.bytes += run.shards[i].BytesToAdd(new_keys, short_rows, full_rows);
    }
  });
}

}  // namespace

void SetMemoryLimit(uint64_t bytes) { memory_limit = bytes; }

void CheckRoom(uint64_t bytes) {
  const uint64_t limit = memory_limit, held = PagePool::held_by_all();
  if (held + bytes <= limit) return;
  Fail(Code::kFailedPrecondition, "there is no room for ", bytes,
       " more bytes within this server's --max-memory of ", limit, " bytes, of which ", held,
       " are in use. Use more servers.");
}

void CheckRoomForStamps(const Table::View& table) {
  const uint64_t limit = memory_limit, held = PagePool::held_by_all();
  uint64_t bytes = 0;
  table.rows->ForEachShard([&](const Shard& shard) {
    bytes += shard.size() * (table.config->layout.stamp_bytes - shard.stamp_bytes());
  });
  if (bytes == 0 || held + bytes <= limit || table.rows->replaying) return;
  Fail(Code::kFailedPrecondition, "there is no room to begin `dense_decay`: its ", bytes,
       " bytes would pass this server's --max-memory of ", limit, " bytes, of which ", held,
       " are in use. Shrink the tables, or use more servers.");
}

Reservation::Reservation(const Table::View& table, const void* keys, size_t count, size_t stride,
                         const StageAfter& stage_after) {
  const uint64_t limit = memory_limit;
  // A change that has been made once is not refused: a backup must not part from its primary.
  if (limit == kNoLimit || table.rows->replaying) return;
  // At worst every key is new, and each shard takes a page for each kind of row.
  const RowLayout& layout = table.config->layout;
  const uint64_t most =
      count * (layout.stamp_bytes + layout.full_bytes + Shard::kIndexBytesPerRow) +
      2 * std::min(count, kShards) * table.rows->pool.page_bytes();
  beside_others_ = std::shared_lock(growing);
  if ((reserved += most) + PagePool::held_by_all() <= limit) {
    bytes_ = most;
    return;
  }
  reserved -= most;
  beside_others_.unlock();

  // Only near the limit is it worth a second lookup, which lets the known keys train on.
  alone_ = std::unique_lock(growing);
  Growth growth;
  Measure(*table.rows, keys, count, stride, stage_after, growth);
  const uint64_t held = PagePool::held_by_all();
  if (growth.rows == 0) alone_.unlock();
  if (growth.bytes == 0 || held + growth.bytes <= limit) return;
  Fail(
      Code::kFailedPrecondition, "there is no room for more rows or vectors: ", growth.rows.load(),
      " new ones would pass this server's --max-memory of ", limit, " bytes, of which ", held,
      " are in use. Shrink the tables, give them a Retention(max_bytes=...), or use more servers.");
}

Reservation::~Reservation() { reserved -= bytes_; }

}  // namespace tf_ps
