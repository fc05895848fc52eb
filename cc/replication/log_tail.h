#ifndef CC_REPLICATION_LOG_TAIL_H_
#define CC_REPLICATION_LOG_TAIL_H_

#include <algorithm>
#include <deque>
#include <mutex>

#include "cc/replication/shipment.h"

namespace tf_ps {

// The latest changes, which another copy may still lack. A backup keeps them too, so that it can
// bring the others up to date when it takes over. Thread-safe.
class LogTail {
 public:
  struct Batch {
    uint64_t first, last;  // positions
    Shipment::Kind kind;
    Buffer<char> message;
  };

  void Add(Batch batch) {
    std::lock_guard lock(mutex_);
    bytes_ += batch.message.size();
    batches_.push_back(std::move(batch));
  }

  void DropUpTo(uint64_t position) {
    std::lock_guard lock(mutex_);
    for (; !batches_.empty() && batches_.front().last <= position; batches_.pop_front()) {
      bytes_ -= batches_.front().message.size();
    }
  }

  // Calls `visit` for the batches that follow `after` without a gap and end by `last`. Returns the
  // position that they reach.
  template <class Visit>
  uint64_t ForEach(uint64_t after, uint64_t last, Visit visit) const {
    std::lock_guard lock(mutex_);
    auto at = std::partition_point(batches_.begin(), batches_.end(),
                                   [&](const Batch& batch) { return batch.first <= after; });
    for (; at != batches_.end() && at->first == after + 1 && at->last <= last; ++at) {
      visit(*at);
      after = at->last;
    }
    return after;
  }

  size_t bytes() const {
    std::lock_guard lock(mutex_);
    return bytes_;
  }

 private:
  mutable std::mutex mutex_;
  std::deque<Batch> batches_;
  size_t bytes_ = 0;
};

}  // namespace tf_ps

#endif  // CC_REPLICATION_LOG_TAIL_H_
