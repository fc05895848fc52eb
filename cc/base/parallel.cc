#include "cc/base/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <numeric>
#include <system_error>
#include <thread>
#include <utility>

#include "cc/base/cgroup.h"
#include "cc/base/simd.h"

namespace tf_ps {
namespace {

class Helpers {
 public:
  // Never destroyed: its threads may outlive main().
  static Helpers*& Get() {
    static Helpers* helpers = [] {
      // A child must not inherit a shard that a helper had locked.
      pthread_atfork([] { Get()->LockWhenIdle(); }, [] { Get()->mutex_.unlock(); },
                     [] { Get() = new Helpers; });
      return new Helpers;
    }();
    return helpers;
  }

  // False if no helper will ever take it.
  bool Offer(std::function<void()> task, bool never_waits) {
    std::unique_lock lock(mutex_);
    if (!first_asleep_ && started_ + 1 < ThreadCount()) TryToStart();
    if (started_ == 0) return false;
    tasks_.push_back({std::move(task), never_waits});
    Helper* const helper = first_asleep_;
    if (helper) {
      first_asleep_ = helper->next_asleep;
      helper->KeepOffThisCore();
      helper->is_called = true;
    }
    lock.unlock();
    if (helper) helper->called.notify_one();
    if (never_waits) loop_or_release_.notify_one();
    return true;
  }

  void Acquire(bool& held) {
    std::unique_lock lock(mutex_);
    while (held) {
      const auto task =
          std::find_if(tasks_.begin(), tasks_.end(), [](auto& t) { return t.never_waits; });
      task == tasks_.end() ? loop_or_release_.wait(lock) : Run(task, lock);
    }
    held = true;
  }

  void Release(bool& held) {
    {
      std::lock_guard lock(mutex_);
      held = false;
    }
    loop_or_release_.notify_all();
  }

 private:
  struct Task {
    std::function<void()> run;
    bool never_waits;
  };

  struct Helper {
    // When no core is idle, Linux may queue a woken thread behind the one that woke it, and leave
    // it there for milliseconds after another core has become free.
    void KeepOffThisCore() {
      const int core = sched_getcpu();
      if (core == std::exchange(avoided_core, core)) return;
      cpu_set_t cores;
      if (sched_getaffinity(getpid(), sizeof cores, &cores) != 0) return;
      if (size_t(CPU_COUNT(&cores)) < ThreadCount()) return;  // as OpenMP may leave the main thread
      CPU_CLR(core, &cores);
      pthread_setaffinity_np(thread, sizeof cores, &cores);
    }

    const pthread_t thread = pthread_self();
    int avoided_core = -1;
    bool is_called = false;
    std::condition_variable called;
    Helper* next_asleep = nullptr;
  };

  void TryToStart() {
    try {
      std::thread(&Helpers::Work, this).detach();
      ++started_;
    } catch (const std::system_error&) {
      // The process is at its limit of threads or memory, and goes on with the helpers that it has.
    }
  }

  void Run(std::deque<Task>::iterator task, std::unique_lock<std::mutex>& lock) {
    std::function<void()> run = std::move(task->run);
    tasks_.erase(task);
    ++running_;
    lock.unlock();
    std::exchange(run, nullptr)();
    lock.lock();
    if (--running_ == 0) idle_.notify_all();
  }

  void Work() {
    pthread_setname_np(pthread_self(), "tf_ps_helper");
    std::unique_lock lock(mutex_);
    for (Helper self;; self.is_called = false) {
      while (!tasks_.empty()) Run(tasks_.begin(), lock);
      self.next_asleep = std::exchange(first_asleep_, &self);
      self.called.wait(lock, [&] { return self.is_called; });
    }
  }

  void LockWhenIdle() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] { return running_ == 0 && tasks_.empty(); });
    lock.release();
  }

  std::mutex mutex_;
  std::condition_variable loop_or_release_, idle_;
  std::deque<Task> tasks_;
  Helper* first_asleep_ = nullptr;
  size_t started_ = 0, running_ = 0;
};

// Shared, because a helper may arrive after the loop has ended.
struct Loop {
  Loop(size_t count, const std::function<void(size_t)>& body) : count(count), body(body) {}

  void Work() {
    FlushSubnormals flush;
    for (size_t i; (i = next.fetch_add(1)) < count;) {
      try {
        body(i);
      } catch (...) {
        std::lock_guard lock(mutex);
        if (!error) error = std::current_exception();
      }
      if (done.fetch_add(1) + 1 == count) {
        std::lock_guard lock(mutex);
        finished.notify_one();
      }
    }
  }

  void Wait() {
    // The last piece is usually microseconds from its end, and a sleep costs more than that.
    for (int tries = 0; tries < 200 && done < count; ++tries) std::this_thread::yield();
    std::unique_lock lock(mutex);
    finished.wait(lock, [&] { return done == count; });
    if (error) std::rethrow_exception(std::exchange(error, nullptr));
  }

  const size_t count;
  const std::function<void(size_t)>& body;
  std::atomic<size_t> next{0}, done{0};
  std::mutex mutex;
  std::condition_variable finished;
  std::exception_ptr error;
};

void RunLoop(size_t count, bool share, bool never_waits, const std::function<void(size_t)>& body) {
  const size_t threads = share ? std::min(count, ThreadCount()) : 1;
  if (threads <= 1) {
    FlushSubnormals flush;
    for (size_t i = 0; i < count; ++i) body(i);
    return;
  }
  auto loop = std::make_shared<Loop>(count, body);
  try {
    for (size_t i = 1; i < threads; ++i)
      Helpers::Get()->Offer([loop] { loop->Work(); }, never_waits);
  } catch (const std::bad_alloc&) {
    // A helper may have begun, and `body` must outlive its work.
  }
  loop->Work();
  loop->Wait();
}

}  // namespace

size_t ThreadCount() {
  static const size_t count = []() -> size_t {
    if (const char* chosen = std::getenv("TF_PS_THREADS")) return std::max(1, std::atoi(chosen));
    cpu_set_t allowed;
    const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    const size_t cores = known ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency();
    return std::clamp<size_t>(std::min<size_t>(cores, CgroupCores().value_or(cores)), 1, 16);
  }();
  return count;
}

void ParallelFor(size_t count, bool share, const std::function<void(size_t)>& body) {
  RunLoop(count, share, true, body);
}

// A thread that waits for a HelpingMutex stays out, since it may be the one that `body` waits for.
void ParallelForTasks(const std::vector<size_t>& sizes, size_t worth_sharing,
                      const std::function<void(size_t)>& body) {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  const bool share = std::accumulate(sizes.begin(), sizes.end(), size_t{0}) >= worth_sharing;
  if (share)
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return sizes[a] > sizes[b]; });
  RunLoop(order.size(), share, false, [&](size_t i) { body(order[i]); });
}

void HelpingMutex::lock() { Helpers::Get()->Acquire(held_); }
void HelpingMutex::unlock() { Helpers::Get()->Release(held_); }

bool RunOnHelper(std::function<void()> task) {
  return ThreadCount() > 1 && Helpers::Get()->Offer(std::move(task), false);
}

}  // namespace tf_ps
