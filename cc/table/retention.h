// Keeping a table bounded, and saying how large it is. Its passes are sweeps; see rows/shard.h.
#ifndef CC_TABLE_RETENTION_H_
#define CC_TABLE_RETENTION_H_

#include <unordered_map>

#include "cc/table/table.h"

namespace tf_ps {

struct Stats {
  uint64_t rows = 0, full_rows = 0, row_bytes = 0, allocated_bytes = 0, evicted_for_memory = 0;
  uint64_t rows_on_disk = 0, disk_bytes = 0, hits = 0, misses = 0;
  uint64_t generation = 0, step = 0;
  Halvings halvings;
  double show = 0, click = 0;  // only `with_totals`, which reads the hot rows
  std::unordered_map<int32_t, uint64_t> rows_by_slot;  // likewise
};

// Rows that a sweep has yet to evict still count, unless it is `with_totals`.
Stats Measure(const Table& table, bool with_totals);

// Finds which cold rows the next BeginShrink that evicts will take. That then need not read them
// under its locks. It changes nothing. Rows that are damaged will stay, and it returns what to say
// of one.
std::string PrepareShrink(Table& table, ShardRange shards, bool ages);

// If it `ages`, every row has gone unseen for one more day. If it `evicts`, it then decays the
// counts, and evicts by score and by unseen days. Requests see all of that at once.
void BeginShrink(Table& table, ShardRange shards, bool ages, bool evicts);
// Returns how many rows the last shrink of each of these shards evicted.
uint64_t FinishShrink(Table& table, ShardRange shards);

// If the rows outgrow their budget, evicts the lowest scores until a tenth of it is free. A large
// table that is just over it instead frees about a tenth of its fullest shard. Requests see that at
// once, but a call waits only until the rows that are still in memory fit the budget.
void EnforceBudget(const Table::View& table);

// What EnforceBudget last decided, once. In a replay it decides nothing, and Evict repeats these.
std::vector<Eviction> TakeEvictions(const Table::View& table);
void Evict(const Table::View& table, Eviction eviction);

}  // namespace tf_ps

#endif  // CC_TABLE_RETENTION_H_
