#ifndef CC_SOCKET_EVENT_LOOP_H_
#define CC_SOCKET_EVENT_LOOP_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "cc/socket/descriptor.h"

namespace tf_ps {

// Threads that wait for descriptors and for posted tasks. Thread-safe.
//
// The thread that sees an event handles it, with no hand-over. Whenever the last idle thread takes
// one, another starts, so a task may block without holding up the others.
class EventLoop : public std::enable_shared_from_this<EventLoop> {
 public:
  using Task = std::function<void()>;  // must not throw

  static std::shared_ptr<EventLoop> Make(size_t most_threads);

  ~EventLoop();

  void Post(Task task);

  // Each Arm, with epoll's `events`, leads to at most one call of `on_ready`. That must bear being
  // called without cause.
  void Watch(int descriptor, Task on_ready);
  void Arm(int descriptor, uint32_t events);
  void Unwatch(int descriptor);

  // Waits for the tasks that are running, and drops all others, also later ones. The threads have
  // then gone: one that was still freeing its OpenSSL state would race with the process's exit.
  void Stop();

 private:
  using Threads = std::list<std::thread>;

  explicit EventLoop(size_t most_threads);
  void StartThread();
  void Work(Threads::iterator self);
  void JoinLastEnded(std::unique_lock<std::mutex>& lock, std::thread next);
  Task TakeTask(int descriptor);

  const size_t most_threads_;
  const Descriptor epoll_, posted_, stopped_;
  std::mutex mutex_;
  std::condition_variable thread_ended_;
  std::deque<Task> tasks_;
  std::unordered_map<int, Task> watched_;
  Threads threads_;
  size_t idle_ = 0;
  std::thread last_ended_;  // which joins the one that ended before it
  bool stopping_ = false;
};

// Calls a task on a loop when it is due. Stop the loop before destroying it.
class Timer {
 public:
  Timer(EventLoop& loop, EventLoop::Task task);

  // Once, or every so many `seconds`. Either replaces what was set before.
  void After(double seconds) { Set(seconds, false); }
  void Every(double seconds) { Set(seconds, true); }

 private:
  void Set(double seconds, bool repeats);

  const Descriptor timer_;
};

}  // namespace tf_ps

#endif  // CC_SOCKET_EVENT_LOOP_H_
