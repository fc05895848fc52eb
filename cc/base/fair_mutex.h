#ifndef CC_BASE_FAIR_MUTEX_H_
#define CC_BASE_FAIR_MUTEX_H_

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

namespace tf_ps {

// Serves its waiters in order. So a long job that lets go between its pieces does let others in.
class FairMutex {
 public:
  void lock() {
    std::unique_lock guard(mutex_);
    if (!std::exchange(held_, true)) return;
    Waiter waiter;
    waiters_.push_back(&waiter);
    waiter.granted.wait(guard, [&] { return waiter.has_it; });
  }

  void unlock() {
    std::lock_guard guard(mutex_);
    held_ = !waiters_.empty();
    if (!held_) return;
    waiters_.front()->has_it = true;
    waiters_.front()->granted.notify_one();
    waiters_.pop_front();
  }

 private:
  struct Waiter {
    std::condition_variable granted;
    bool has_it = false;
  };

  std::mutex mutex_;
  std::deque<Waiter*> waiters_;
  bool held_ = false;
};

}  // namespace tf_ps

#endif  // CC_BASE_FAIR_MUTEX_H_
