// A step's reads: the distinct keys of each feature, and their rows, in one request to each server.
#ifndef CC_CLIENT_PULLING_H_
#define CC_CLIENT_PULLING_H_

#include <functional>

#include "cc/client/table_client.h"

namespace tf_ps {

// The ids of one feature.
struct PullTask {
  std::shared_ptr<TableClient> table;
  const uint64_t* ids;
  size_t count;
  PullOptions options;
  int32_t* index;  // gets the row of each id, or kPadding

  size_t distinct = 0;
  uint64_t* keys = nullptr;
  float* rows = nullptr;
  uint64_t generation = 0;  // gets that of the rows
};

// Calls `allocate` once each task has its number of `distinct` keys, to set its `keys` and `rows`.
// Rows that were prefetched and are still fresh enough are not asked for again.
void PullAll(std::vector<PullTask>& tasks, const std::function<void()>& allocate);

struct PrefetchTask {
  std::shared_ptr<TableClient> table;
  const uint64_t* ids;
  size_t count;
};

// Starts the training pulls of a coming batch. Its rows are used if by then their table has had no
// more than `max_staleness` further updates from this process.
void PrefetchAll(const std::vector<PrefetchTask>& tasks, uint64_t max_staleness);

}  // namespace tf_ps

#endif  // CC_CLIENT_PULLING_H_
