#ifndef CC_CLIENT_TABLE_CLIENT_H_
#define CC_CLIENT_TABLE_CLIENT_H_

#include <functional>
#include <string>

#include "cc/client/merge.h"
#include "cc/client/prefetch.h"

namespace tf_ps {

// A learning rate, or the id of the schedule that gives one. The schedule itself runs in the graph.
struct Rate {
  float value = 0;
  uint64_t schedule = 0;
};

struct PushOptions {
  std::optional<uint64_t> epoch;  // of the rows that the gradients were taken at
  Rate scheduled, wide_scheduled;
  std::optional<float> loss_scale;  // with one, a gradient that is not finite is skipped
  bool step_is_finite = true;       // as far as the step's other gradients go
  ReplicaPart replica;              // its group, rank and size
};

// What the ops and tf_ps.Table do to a table, wherever it is. Thread-safe.
// Every method first throws the failure of an earlier queued push, if there was one.
class TableClient {
 public:
  struct Outputs {
    uint64_t* keys;
    float* rows;
  };

  TableClient(std::string name, const Settings& settings, std::shared_ptr<Transport> transport);

  const std::string& name() const { return name_; }
  Settings settings() const;
  void SetPolicy(const Settings& settings, Rate rate, Rate wide_rate);
  Transport& transport() const { return *transport_; }

  // Finds the distinct keys of `ids`, calls `allocate` with their number, and fills in the keys and
  // their rows. index[i] is the row of ids[i], or kPadding. Returns the rows' epoch.
  uint64_t Pull(const uint64_t* ids, size_t count, PullOptions options, int32_t* index,
                const std::function<Outputs(size_t)>& allocate);

  // The two halves of Pull, for a pipeline that runs them in different threads.
  KeySet Deduplicate(const uint64_t* ids, size_t count, int32_t* index);
  uint64_t Fetch(const uint64_t* keys, size_t count, PullOptions options, float* rows);

  // One row for each id, repeats and padding included.
  void Lookup(const uint64_t* ids, size_t count, PullOptions options, float* rows);

  // Starts the training pull of a coming batch. Its rows are used if by then the table has had no
  // more than `max_staleness` further updates from this process. A step makes `pulls` of them.
  void Prefetch(const uint64_t* ids, size_t count, uint64_t max_staleness, size_t pulls = 1);
  void ForgetPrefetched() { prefetched_.Clear(); }

  // Queues one update. Bad input throws before anything is sent.
  void Push(const std::vector<Contribution>& parts, const PushOptions& options);

  std::atomic<uint64_t> skipped_steps{0}, prefetch_hits{0};

 private:
  KeySet Distinct(const uint64_t* ids, size_t count, int32_t* index);
  uint64_t Finish(PendingPull& pull, int64_t started, size_t keys, PullOptions options);
  bool IsCurrent(const std::shared_ptr<PrefetchedBatch>& batch);
  uint64_t Await(PendingPull& pull);
  float Choose(Rate set, Rate scheduled) const;

  const std::string name_;
  const std::shared_ptr<Transport> transport_;
  mutable std::mutex mutex_;
  Settings settings_;
  Rate rate_, wide_rate_;
  std::atomic<size_t> last_distinct_{0};
  std::atomic<bool> trains_with_counts_{false};
  PrefetchCache prefetched_;
};

}  // namespace tf_ps

#endif  // CC_CLIENT_TABLE_CLIENT_H_
