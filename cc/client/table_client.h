#ifndef CC_CLIENT_TABLE_CLIENT_H_
#define CC_CLIENT_TABLE_CLIENT_H_

#include <string>

#include "cc/client/prefetch.h"
#include "cc/embedding/merge.h"

namespace tf_ps {

// A learning rate, or the id of the schedule that gives one. The schedule itself runs in the graph.
struct Rate {
  float value = 0;
  uint64_t schedule = 0;
};

struct PushOptions {
  std::optional<uint64_t> generation;  // of the rows that the gradients were taken at
  Rate scheduled, wide_scheduled;
  std::optional<float> loss_scale;  // with one, a gradient that is not finite is skipped
  bool step_is_finite = true;       // as far as the step's other gradients go
  ReplicaPart replica;              // its group, rank and size
};

// This process's handle of a table, wherever it is. Thread-safe.
// Whatever reads or writes first throws the failure of an earlier queued push, if there was one.
class TableClient {
 public:
  TableClient(std::string name, const Settings& settings, std::shared_ptr<Transport> transport);

  const std::string& name() const { return name_; }
  Settings settings() const;
  void SetPolicy(const Settings& settings, Rate rate, Rate wide_rate);
  Transport& transport() const { return *transport_; }

  // The distinct keys of `ids`. index[i] is the place of ids[i] among them, or kPadding.
  KeySet Distinct(const uint64_t* ids, size_t count, int32_t* index);
  // Returns the generation of the rows.
  uint64_t Await(PendingPull& pull);

  // One row for each id, repeats and padding included.
  void Lookup(const uint64_t* ids, size_t count, PullOptions options, float* rows);

  // Queues one update. Bad input throws before anything is sent.
  void Push(const std::vector<Contribution>& parts, const PushOptions& options);

  // One table's share of a step.
  struct PushTask {
    TableClient* table;
    std::vector<Contribution> parts;
    PushOptions options;
  };
  // Queues one update of each table, in one request to each server. If any gradient is not finite,
  // no table's weights move. Bad input throws before anything is sent.
  static void PushAll(const std::vector<PushTask>& tasks);

  void ForgetPrefetched() { prefetched.Clear(); }

  PrefetchCache prefetched;
  std::atomic<bool> trains_with_counts{false};  // so that a prefetch asks for them too
  std::atomic<uint64_t> skipped_steps{0}, prefetch_hits{0};

 private:
  // Returns whether the gradients are finite.
  bool Prepare(const PushTask& task, OwnedUpdate& update) const;
  void Queue(std::shared_ptr<OwnedUpdate> update, const ReplicaPart& replica, bool is_finite);
  float Choose(Rate set, Rate scheduled) const;
  float HalvingsAt(float rate, const OptimizerSettings& optimizer) const;

  const std::string name_;
  const std::shared_ptr<Transport> transport_;
  mutable std::mutex mutex_;
  Settings settings_;
  Rate rate_, wide_rate_;
  std::atomic<size_t> most_distinct_{0};
};

}  // namespace tf_ps

#endif  // CC_CLIENT_TABLE_CLIENT_H_
