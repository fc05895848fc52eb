#include "cc/socket/connection.h"

#include <sys/epoll.h>

namespace tf_ps {
namespace {

// Frames that arrive together are handled together, and their answers leave in one system call.
constexpr size_t kMostFramesAtOnce = 64, kLargeBytes = 128 << 10;

}  // namespace

Connection::Connection(std::shared_ptr<EventLoop> loop, std::unique_ptr<Stream> stream,
                       Options options)
    : loop_(std::move(loop)), options_(options), stream_(std::move(stream)) {}

void Connection::Start(OnFrame on_frame, std::function<void()> on_end) {
  std::lock_guard lock(mutex_);
  on_frame_ = std::move(on_frame);
  on_end_ = std::move(on_end);
  loop_->Watch(stream_->socket(), [self = shared_from_this()] { self->OnReady(); });
  Arm();
}

void Connection::Send(uint64_t id, uint32_t kind, Buffer<char> body, bool more) {
  std::lock_guard lock(mutex_);
  if (!stream_) return;
  try {
    const FrameHeader header{id, kind, static_cast<uint32_t>(body.size())};
    stream_->Write({reinterpret_cast<const char*>(&header), sizeof header});
    stream_->Write(std::move(body));
  } catch (const std::bad_alloc&) {
    return Shut();
  }
  if (more || reader_ == std::this_thread::get_id()) return;
  Flush();
  if (stream_->has_unsent() && reader_ == std::thread::id()) Arm();
}

bool Connection::has_unsent() {
  std::lock_guard lock(mutex_);
  return stream_ && stream_->has_unsent();
}

void Connection::AwaitSent(std::optional<double> seconds) {
  std::unique_lock lock(mutex_);
  auto is_sent = [&] { return !stream_ || !stream_->has_unsent(); };
  if (!seconds) return sent_.wait(lock, is_sent);
  const auto deadline = std::chrono::system_clock::now() + std::chrono::duration<double>(*seconds);
  sent_.wait_until(lock, deadline, is_sent);
}

void Connection::Close() {
  std::lock_guard lock(mutex_);
  if (stream_) Shut();
}

void Connection::Shut() {
  stream_->Shut();
  sent_.notify_all();
}

void Connection::Flush() {
  try {
    stream_->Flush();
  } catch (const std::exception&) {
    return Shut();
  }
  if (!stream_->has_unsent()) sent_.notify_all();
}

// A socket that has room is ready at once, which brings a thread back for what was read ahead.
void Connection::Arm() {
  const bool writes = stream_->has_unsent(), reads = !(writes && options_.waits_for_peer);
  loop_->Arm(stream_->socket(),
             (reads ? EPOLLIN : 0u) | (writes || may_have_more_ ? EPOLLOUT : 0u));
}

bool Connection::ReadFrames(std::vector<Frame>& frames, size_t& bytes) {
  if (options_.waits_for_peer && stream_->has_unsent()) return true;
  try {
    may_have_more_ = false;
    auto& [header, body] = incoming_;
    while (stream_->ReadRest(reinterpret_cast<char*>(&header), sizeof header, header_bytes_)) {
      if (header.size > options_.largest_frame) return false;
      body.resize(header.size);
      if (!stream_->ReadRest(body.data(), header.size, body_bytes_)) break;
      bytes += header.size;
      frames.push_back(std::exchange(incoming_, {}));
      header_bytes_ = body_bytes_ = 0;
      may_have_more_ = frames.size() == kMostFramesAtOnce || bytes >= kLargeBytes;
      if (may_have_more_) break;
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Connection::OnReady() {
  std::unique_lock lock(mutex_);
  if (!stream_ || reader_ != std::thread::id()) return;
  Flush();
  std::vector<Frame> frames;
  size_t bytes = 0;
  bool goes_on = ReadFrames(frames, bytes);
  const bool stays_reader = !goes_on || options_.keeps_order || bytes < kLargeBytes;
  stays_reader ? void(reader_ = std::this_thread::get_id()) : Arm();

  lock.unlock();
  try {
    for (Frame& frame : frames) on_frame_(std::move(frame));
  } catch (const std::exception&) {
    goes_on = false;
  }
  if (!stays_reader) return goes_on ? void() : Close();

  lock.lock();
  reader_ = {};
  Flush();
  if (goes_on) return Arm();
  loop_->Unwatch(stream_->socket());
  stream_.reset();
  sent_.notify_all();
  incoming_ = {};
  lock.unlock();
  on_end_();
}

}  // namespace tf_ps
