#ifndef CC_NET_TRANSPORT_H_
#define CC_NET_TRANSPORT_H_

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "cc/embedding/owned_update.h"
#include "cc/table/table.h"

namespace tf_ps {

// Destroying it abandons the pull: its buffers are not touched afterwards.
class PendingPull {
 public:
  virtual ~PendingPull() = default;
  // Returns the generation of the rows, or throws.
  virtual uint64_t Wait() = 0;
  // After Wait: for how many nanoseconds it was held back for the pushes that it must see.
  virtual int64_t held() const = 0;
};

// The way to one table. Thread-safe. A pull sees every push that was made before it began.
class Transport {
 public:
  virtual ~Transport() = default;

  // Whether StartPull does the work itself, on the calling thread.
  virtual bool is_embedded() const { return false; }

  // `keys` and `rows` must outlive the result.
  virtual std::unique_ptr<PendingPull> StartPull(const uint64_t* keys, size_t count,
                                                 PullOptions options, float* rows) = 0;
  // Queues the update. Blocks only while the queue is full.
  virtual void Push(std::shared_ptr<const OwnedUpdate> update) = 0;
  // Waits until the pushes that pulls have seen uncommitted are acknowledged or have failed.
  virtual void AwaitReadPushes() {}
  // Waits until every queued push is applied or has failed.
  virtual void Drain() = 0;

  // Throws, once, the first failure of a queued push.
  void RaiseFailedPush() {
    std::lock_guard lock(failure_mutex_);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void NoteFailedPush(std::exception_ptr failure) {
    std::lock_guard lock(failure_mutex_);
    if (!failure_) failure_ = failure;
  }

  // The newest generation that this process has heard of.
  uint64_t generation() const { return generation_; }
  void NoteGeneration(uint64_t generation) {
    for (uint64_t known = generation_;
         known < generation && !generation_.compare_exchange_weak(known, generation);) {
    }
  }

  // Takes in what the servers say. After a clear or a load, the count of updates is theirs.
  void Follow(uint64_t generation, uint64_t step) {
    NoteGeneration(generation);
    std::lock_guard lock(groups_mutex_);
    if (generation <= generation_of_steps_) return;
    generation_of_steps_ = generation;
    steps = step;
  }

  // Counts this process's parts in the group's steps, from 1.
  uint64_t NextStepOf(uint64_t group) {
    std::lock_guard lock(groups_mutex_);
    return ++steps_by_group_[group];
  }

  // The number of updates that the table has had, as far as this process knows.
  std::atomic<uint64_t> steps{0};

 private:
  std::atomic<uint64_t> generation_{0};
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::mutex groups_mutex_;
  std::map<uint64_t, uint64_t> steps_by_group_;
  uint64_t generation_of_steps_ = 0;
};

}  // namespace tf_ps

#endif  // CC_NET_TRANSPORT_H_
