#include "cc/table/memory_limit.h"

namespace tf_ps {
namespace {

std::atomic<uint64_t> memory_limit{~uint64_t{0}};

}  // namespace

void SetMemoryLimit(uint64_t bytes) { memory_limit = bytes; }

void CheckRoomFor(const Table::View& table, const void* keys, size_t count, size_t stride) {
  const uint64_t limit = memory_limit;
  if (limit == ~uint64_t{0}) return;
  const uint64_t held = Rows::footprint_of_all();
  const size_t row_bytes = table.rules->layout.full_bytes + Shard::kIndexBytesPerRow;
  if (held + count * row_bytes <= limit) return;
  // Only near the limit is it worth a second lookup, which lets the known keys train on.
  std::atomic<size_t> lacking = 0;
  table.rows->ForShardsOf(keys, count, stride, [&](Shard& shard, const Probe* probes, size_t n) {
    for (size_t i = 0; i < n; ++i) {
      const Row* row = shard.Find(Mix(probes[i].key), probes[i].key);
      lacking += !row || row->stage != Stage::kFull;
    }
  });
  if (lacking == 0 || held + lacking * row_bytes <= limit) return;
  Fail(
      Code::kFailedPrecondition, "no row was changed, because ", lacking.load(),
      " new ones would pass this server's --max-memory of ", limit, " bytes, of which ", held,
      " are in use. Shrink the tables, give them a Retention(max_bytes=...), or use more servers.");
}

}  // namespace tf_ps
