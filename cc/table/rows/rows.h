// What a table consists of at one moment.
#ifndef CC_TABLE_ROWS_ROWS_H_
#define CC_TABLE_ROWS_ROWS_H_

#include <array>
#include <atomic>
#include <functional>

#include "cc/table/rows/precision.h"
#include "cc/table/rows/walk.h"
#include "cc/table/update/dense_decay.h"
#include "cc/table/update/initializer.h"
#include "cc/table/update/optimizer.h"

namespace tf_ps {

// The settings, and what follows from them. A change of policy makes a new one.
struct Config {
  explicit Config(const Settings& settings)
      : settings(settings),
        layout(settings),
        optimizer(settings.optimizer, settings.dim),
        wide_optimizer(settings.wide_optimizer, settings.wide) {}

  float InitialWide(uint64_t key) const {
    float weight;
    Initialize(settings.wide_initializer, Purpose::kWide, settings.seed, key, 1, &weight);
    return weight;
  }

  // As it is stored, so that a key reads the same before and after its row is made.
  void InitialVector(uint64_t key, size_t dim, float* out) const {
    Initialize(settings.initializer, Purpose::kVector, settings.seed, key, dim, out);
    if (settings.precision == Precision::kFloat16) {
      for (size_t i = 0; i < dim; ++i) out[i] = FromFloat16(ToFloat16(out[i], kNearest));
    } else if (settings.precision == Precision::kBfloat16) {
      for (size_t i = 0; i < dim; ++i) out[i] = FromBfloat16(ToBfloat16(out[i], kNearest));
    } else if (settings.precision == Precision::kInt8) {
      RoundToInt8(out, dim);
    }
  }

  // Set a part's weights, with fresh optimiser state.
  void StartWide(Row& row, float weight) const {
    *row.At<float>(layout.wide) = weight;
    wide_optimizer.InitializeState(row.At<float>(layout.wide_state));
    if (layout.wide_updates) *row.At<uint32_t>(layout.wide_updates) = 0;
  }
  void StartVector(Row& row, size_t dim, const float* weights) const {
    StoreVector(settings.precision, weights, dim, row.At<char>(layout.vector));
    optimizer.InitializeState(row.At<float>(layout.vector_state));
    if (layout.vector_updates) *row.At<uint32_t>(layout.vector_updates) = 0;
  }

  const Settings settings;
  const RowLayout layout;
  const Optimizer optimizer, wide_optimizer;
};

// The shards from `first` to before `end`.
struct ShardRange {
  size_t first = 0, end = kShards;

  void Check() const {
    Require(first <= end && end <= kShards, "a table has ", kShards, " shards");
  }
};

// One round of eviction for memory: the rows whose worth in `round` is up to `cutoff` go.
struct Eviction {
  uint64_t round, cutoff;
  ShardRange shards;
};

// The rows of one generation. `clear` and `load` start a new one, and a request that is under way
// finishes on the old, so no request needs a lock on the whole table.
class Rows {
 public:
  using Visit = std::function<void(Run)>;

  // The order of a scan follows from `salt`.
  Rows(const RowLayout& layout, uint64_t generation, uint64_t salt);

  // Calls `visit` with the shard locked, unless it already holds the change that is being replayed.
  template <class VisitShard>
  void Visiting(Shard& shard, VisitShard&& visit) {
    std::lock_guard lock(shard);
    if (!HoldsReplayedChange(shard)) visit(shard);
  }

  // Calls `visit` for runs that together have every key, settled. A shard's keys are in one run, in
  // the order given. Large requests use several threads. `keys` are `stride` bytes apart.
  void ForRunsOf(const void* keys, size_t count, size_t stride, const Visit& visit);

  // Calls `visit` with each shard locked, one at a time.
  template <class VisitShard>
  void ForEachShard(ShardRange range, VisitShard visit) {
    range.Check();
    for (size_t i = range.first; i < range.end; ++i) Visiting(shards[i], visit);
  }
  template <class VisitShard>
  void ForEachShard(VisitShard visit) {
    ForEachShard({}, visit);
  }

  // Of those shards that have any just now, a piece at a time. Hold no shard's lock.
  void FinishUpkeep(ShardRange range = {});

  // Of all rows, as they are in memory, and of those that are there. These take no lock, so they
  // leave out the changes that are under way.
  size_t bytes() const;
  size_t hot_bytes() const;

  // Made at the first call. Hold the shard's lock.
  ColdRows& ColdOf(Shard& shard);

  // The clock of dense_decay.h. Once it is not zero, every row has stamps. Read with a shard
  // locked, it is behind none of that shard's stamps.
  Halvings halvings() const { return {wide_halvings_, vector_halvings_}; }
  // The clock's first move gives the rows their stamps, in one pass. Hold no shard's lock.
  void AdvanceClock(Halvings by);
  void AdvanceClockTo(Halvings at_least);

  const uint64_t generation, salt;
  const RowLayout layout;
  PagePool pool;
  Tier tier;
  std::array<Shard, kShards> shards;
  std::atomic<uint64_t> step{0};       // the highest that a push has carried
  std::atomic<uint64_t> replaying{0};  // the position of a journal's change; see shard_snapshot.h
  std::mutex eviction;
  std::vector<Eviction> last_evictions;  // under `eviction`

 private:
  class Sorted;

  bool HoldsReplayedChange(const Shard& shard) const {
    return replaying && replaying <= shard.snapshot_position;
  }
  // Of the set `among`. Returns the set of those that others had locked.
  uint64_t VisitFreeShards(const Sorted& keys, ShardRange range, uint64_t among,
                           const Visit& visit);
  void SetClock(Halvings now);

  std::mutex clock_mutex_;  // for those who move it
  std::atomic<double> wide_halvings_{0}, vector_halvings_{0};
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_ROWS_H_
