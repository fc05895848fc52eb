// The process's helper threads: one fewer than its cores or its CPU quota, at most 15, or
// TF_PS_THREADS - 1.
//
// Helpers only speed work up. The caller always takes part and never waits for one to arrive, so
// everything still finishes when they are busy, or gone after a fork.
#ifndef CC_BASE_PARALLEL_H_
#define CC_BASE_PARALLEL_H_

#include <cstddef>
#include <functional>
#include <vector>

namespace tf_ps {

// The caller and the helpers.
size_t ThreadCount();

// Calls `body(i)` for each i below `count`, with helpers if `share` is set. Rethrows the first
// error.
void ParallelFor(size_t count, bool share, const std::function<void(size_t)>& body);

// The same for tasks of these `sizes`, the largest first, with helpers if they add up to
// `worth_sharing`. Here `body` may also wait for other threads.
void ParallelForTasks(const std::vector<size_t>& sizes, size_t worth_sharing,
                      const std::function<void(size_t)>& body);

// A mutex whose waiters take part in any ParallelFor, such as its holder's, instead of sleeping.
class HelpingMutex {
 public:
  void lock();
  void unlock();

 private:
  bool held_ = false;
};

// Offers `task` to a helper. False if there is none, and then it does not run.
bool RunOnHelper(std::function<void()> task);

}  // namespace tf_ps

#endif  // CC_BASE_PARALLEL_H_
