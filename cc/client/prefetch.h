#ifndef CC_CLIENT_PREFETCH_H_
#define CC_CLIENT_PREFETCH_H_

#include <deque>

#include "cc/embedding/key_set.h"
#include "cc/net/transport.h"

namespace tf_ps {

// A coming batch whose rows are on their way.
struct PrefetchedBatch {
  Buffer<uint64_t> ids;
  Buffer<int32_t> index;
  KeySet keys;
  bool with_counts;
  uint64_t last_step;  // after more updates than this, the rows are too stale
  Buffer<float> rows = {};
  std::unique_ptr<PendingPull> pull = nullptr;  // last: it writes to `rows` until it is destroyed
};

// The few batches that were prefetched for a table. Thread-safe.
class PrefetchCache {
 public:
  void Add(std::shared_ptr<PrefetchedBatch> batch, size_t capacity);

  // Removes and returns the batch of exactly these ids.
  std::shared_ptr<PrefetchedBatch> TakeExact(const uint64_t* ids, size_t count, bool with_counts,
                                             uint64_t step);

  // The newest batch that has all of `keys`, as a global batch has a replica's. `numbers` then
  // holds each key's place in it.
  std::shared_ptr<PrefetchedBatch> FindCovering(const uint64_t* keys, size_t count,
                                                bool with_counts, uint64_t step,
                                                Buffer<int32_t>& numbers);

  void Clear();

 private:
  void DropStale(uint64_t step);

  std::mutex mutex_;
  std::deque<std::shared_ptr<PrefetchedBatch>> batches_;
};

}  // namespace tf_ps

#endif  // CC_CLIENT_PREFETCH_H_
