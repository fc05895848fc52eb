#ifndef CC_SOCKET_CONNECTION_H_
#define CC_SOCKET_CONNECTION_H_

#include <atomic>
#include <condition_variable>
#include <optional>
#include <thread>

#include "cc/socket/event_loop.h"
#include "cc/socket/stream.h"

namespace tf_ps {

// As protos/tf_ps.proto describes it.
struct FrameHeader {
  enum Kind : uint32_t { kPull = 1, kPush, kAnswer, kDeclined, kBundle };
  uint64_t id;
  uint32_t kind;
  uint32_t size;
};
static_assert(sizeof(FrameHeader) == 16);

struct Frame {
  FrameHeader header;
  Buffer<char> body;
};

// Either end of a data connection: frames in both directions, read on a loop's threads.
// Thread-safe.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  struct Options {
    size_t largest_frame = 65 << 20;
    // A peer that does not take its answers is then not asked for more requests.
    bool waits_for_peer = false;
    // Otherwise the frames after a large one are read and handled beside it.
    bool keeps_order = false;
  };
  // If it throws, the connection ends.
  using OnFrame = std::function<void(Frame)>;

  Connection(std::shared_ptr<EventLoop> loop, std::unique_ptr<Stream> stream, Options options);

  // The loop then holds it until it ends. `on_end` comes once, unless the loop is stopped first.
  void Start(OnFrame on_frame, std::function<void()> on_end);

  // Never blocks, and does nothing after the end. With `more`, it waits for the next Send.
  void Send(uint64_t id, uint32_t kind, Buffer<char> body, bool more = false);
  bool has_unsent();
  // Until nothing is left to send, as after Close, or for `seconds` at most.
  void AwaitSent(std::optional<double> seconds = {});

  // Drops what is unsent. The end follows, on the loop.
  void Close();

 private:
  void OnReady();
  // Returns whether the connection goes on.
  bool ReadFrames(std::vector<Frame>& frames, size_t& bytes);
  void Flush();
  void Shut();
  void Arm();

  const std::shared_ptr<EventLoop> loop_;
  const Options options_;
  OnFrame on_frame_;
  std::function<void()> on_end_;

  std::mutex mutex_;
  std::condition_variable sent_;
  std::unique_ptr<Stream> stream_;  // null after the end
  std::thread::id reader_;          // the thread that is to arm the socket again, if any
  Frame incoming_{};
  size_t header_bytes_ = 0, body_bytes_ = 0;
  bool may_have_more_ = true;  // read ahead, where epoll does not see it
};

}  // namespace tf_ps

#endif  // CC_SOCKET_CONNECTION_H_
