#include "cc/socket/event_loop.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

namespace tf_ps {
namespace {

constexpr int kIdleMilliseconds = 30'000;
constexpr size_t kThreadsKept = 2;

thread_local const EventLoop* current = nullptr;

void Control(int epoll, int operation, int descriptor, uint32_t events) {
  epoll_event event{events, {}};
  event.data.fd = descriptor;
  if (epoll_ctl(epoll, operation, descriptor, &event) == 0 || operation != EPOLL_CTL_ADD) return;
  Fail(Code::kFailedPrecondition, "cannot watch a connection: ", std::strerror(errno));
}

}  // namespace

std::shared_ptr<EventLoop> EventLoop::Make(size_t most_threads) {
  const std::shared_ptr<EventLoop> loop(new EventLoop(most_threads));
  std::lock_guard lock(loop->mutex_);
  loop->StartThread();
  if (loop->threads_.empty()) Fail(Code::kFailedPrecondition, "cannot start a thread");
  return loop;
}

EventLoop::EventLoop(size_t most_threads)
    : most_threads_(most_threads),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      posted_(eventfd(1, EFD_CLOEXEC)),  // always readable, and armed while there are tasks
      stopped_(eventfd(0, EFD_CLOEXEC)) {
  Control(epoll_, EPOLL_CTL_ADD, posted_, EPOLLONESHOT);
  Control(epoll_, EPOLL_CTL_ADD, stopped_, EPOLLIN);
}

EventLoop::~EventLoop() {
  if (last_ended_.joinable()) last_ended_.detach();
}

void EventLoop::Post(Task task) {
  {
    std::lock_guard lock(mutex_);
    if (stopping_) return;
    tasks_.push_back(std::move(task));
    if (tasks_.size() > 1) return;
  }
  Arm(posted_, EPOLLIN);
}

void EventLoop::Watch(int descriptor, Task on_ready) {
  std::lock_guard lock(mutex_);
  if (stopping_) return;
  Control(epoll_, EPOLL_CTL_ADD, descriptor, EPOLLONESHOT);
  watched_[descriptor] = std::move(on_ready);
}

void EventLoop::Arm(int descriptor, uint32_t events) {
  Control(epoll_, EPOLL_CTL_MOD, descriptor, events | EPOLLONESHOT);
}

void EventLoop::Unwatch(int descriptor) {
  Control(epoll_, EPOLL_CTL_DEL, descriptor, 0);
  std::unique_lock lock(mutex_);
  const auto destroyed_without_the_lock = watched_.extract(descriptor);
  lock.unlock();
}

void EventLoop::Stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  eventfd_write(stopped_, 1);
  thread_ended_.wait(lock, [&] { return threads_.size() <= size_t{current == this}; });
  const auto destroyed_without_the_lock =
      std::pair{std::exchange(tasks_, {}), std::exchange(watched_, {})};
  JoinLastEnded(lock, {});
}

// Lets go of the lock first.
void EventLoop::JoinLastEnded(std::unique_lock<std::mutex>& lock, std::thread next) {
  std::thread ended = std::exchange(last_ended_, std::move(next));
  lock.unlock();
  if (ended.joinable()) ended.join();
}

// A process that is at its limit of threads or memory goes on with those that it has.
void EventLoop::StartThread() {
  try {
    Threads started(1);
    started.front() = std::thread(&EventLoop::Work, shared_from_this(), started.begin());
    threads_.splice(threads_.end(), started);
    ++idle_;
  } catch (const std::exception&) {
  }
}

void EventLoop::Work(Threads::iterator self) {
  pthread_setname_np(pthread_self(), "tf_ps_loop");
  current = this;
  std::unique_lock lock(mutex_, std::defer_lock);
  for (;; lock.unlock()) {
    epoll_event event;
    const int events = epoll_wait(epoll_, &event, 1, kIdleMilliseconds);
    lock.lock();
    if (stopping_ || (events == 0 && idle_ > kThreadsKept)) break;
    Task task = events > 0 ? TakeTask(event.data.fd) : nullptr;
    if (!task) continue;
    if (--idle_ == 0 && threads_.size() < most_threads_) StartThread();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    ++idle_;
  }
  std::thread own = std::move(*self);
  threads_.erase(self);
  --idle_;
  thread_ended_.notify_all();
  JoinLastEnded(lock, std::move(own));
}

EventLoop::Task EventLoop::TakeTask(int descriptor) {
  if (descriptor != posted_) {
    const auto found = watched_.find(descriptor);
    return found == watched_.end() ? nullptr : found->second;
  }
  if (tasks_.empty()) return nullptr;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  if (!tasks_.empty()) Arm(posted_, EPOLLIN);
  return task;
}

Timer::Timer(EventLoop& loop, EventLoop::Task task)
    : timer_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) {
  loop.Watch(timer_, [&loop, timer = int{timer_}, task = std::move(task)] {
    if (uint64_t times; read(timer, &times, sizeof times) > 0) task();
    loop.Arm(timer, EPOLLIN);
  });
  loop.Arm(timer_, EPOLLIN);
}

void Timer::Set(double seconds, bool repeats) {
  const timespec span{time_t(seconds), long((seconds - time_t(seconds)) * 1e9)};
  const itimerspec setting{repeats ? span : timespec{}, span};
  timerfd_settime(timer_, 0, &setting, nullptr);
}

}  // namespace tf_ps
