// A data connection for threads that block, as between a CPU worker and its heterogeneous worker.
#ifndef CC_SOCKET_PIPE_H_
#define CC_SOCKET_PIPE_H_

#include "cc/socket/connection.h"
#include "cc/socket/handshake.h"

namespace tf_ps {

// Items for a thread that waits for them. Thread-safe.
template <class T>
class Inbox {
 public:
  void Put(T item) {
    std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    changed_.notify_one();
  }

  // None once it is closed and empty.
  std::optional<T> Take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || !items_.empty(); });
    if (items_.empty()) return std::nullopt;
    T item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  void Close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<T> items_;
  bool closed_ = false;
};

// Carries messages of up to 4 GiB both ways, in order. Thread-safe.
class Pipe {
 public:
  explicit Pipe(std::unique_ptr<Stream> stream);
  ~Pipe() { Close(0); }

  // Queues it. After the end it is dropped.
  void Send(Buffer<char> message);
  // None after the end.
  std::optional<Buffer<char>> Receive() { return received_.Take(); }
  // Returns once the system has all that was queued, or after the end.
  void AwaitSent() { connection_->AwaitSent(); }
  // Gives what is queued up to `seconds` to leave.
  void Close(double seconds);

 private:
  Inbox<Buffer<char>> received_;
  const std::shared_ptr<EventLoop> loop_ = EventLoop::Make(1);
  const std::shared_ptr<Connection> connection_;
};

class PipeListener {
 public:
  PipeListener(Descriptor socket, Listener::Settings settings);

  // Blocks. Null after Close.
  std::shared_ptr<Pipe> Accept() { return accepted_.Take().value_or(nullptr); }
  void Close();

 private:
  Inbox<std::shared_ptr<Pipe>> accepted_;
  std::optional<Listener> listener_;
};

}  // namespace tf_ps

#endif  // CC_SOCKET_PIPE_H_
