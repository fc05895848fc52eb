#include "cc/client/channel.h"

#include <unistd.h>

#include <random>

namespace tf_ps {
namespace {

constexpr size_t kWindow = 8;
constexpr char kClosed[] = "the connection to the table servers is closed";

uint64_t RandomId() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

std::shared_ptr<Channel> Channel::Make(size_t servers) {
  // A forked child leaks it: destroying a condition variable there would wait for the parent's
  // threads.
  return {new Channel(servers), [](Channel* channel) {
            if (channel->process_ == getpid()) delete channel;
          }};
}

Channel::Channel(size_t servers)
    : process_(getpid()),
      session_(RandomId()),
      lanes_(servers),
      lines_(servers, [this](std::shared_ptr<Rpc> rpc) { Enqueue(std::move(rpc)); }) {}

void Channel::CheckProcess() const {
  if (process_ == getpid()) return;
  Fail(Code::kFailedPrecondition,
       "this table was connected before the process forked, and gRPC does not survive a fork. "
       "Start the child with multiprocessing's \"spawn\" method, and connect there.");
}

void Channel::CheckOpen() const {
  if (closed_) Fail(Code::kFailedPrecondition, kClosed);
}

void Channel::Dispatch(std::shared_ptr<Rpc> rpc, std::unique_lock<std::mutex>& lock) {
  const Lane& lane = lanes_[rpc->envelope.server];
  rpc->envelope.session = session_;
  rpc->envelope.settled = lane.in_flight.empty() ? lane.sent : lane.in_flight.begin()->first - 1;
  if (lines_.Send(rpc)) return;
  lock.unlock();
  Enqueue(std::move(rpc));
}

void Channel::Enqueue(std::shared_ptr<Rpc> rpc) {
  std::unique_lock lock(mutex_);
  if (closed_) {
    lock.unlock();
    return rpc->Fail(Error(Code::kFailedPrecondition, kClosed));
  }
  queue_.push_back(std::move(rpc));
  lock.unlock();
  queued_.notify_one();
}

void Channel::SendPull(std::shared_ptr<Rpc> rpc) {
  CheckProcess();
  std::unique_lock lock(mutex_);
  CheckOpen();
  for (const auto& [number, table_id] : lanes_[rpc->envelope.server].in_flight) {
    if (table_id == rpc->envelope.table_id) rpc->envelope.sequence = number;
  }
  Dispatch(std::move(rpc), lock);
}

void Channel::SendPush(std::shared_ptr<Rpc> rpc, uint64_t seen) {
  CheckProcess();
  std::unique_lock lock(mutex_);
  Lane& lane = lanes_[rpc->envelope.server];
  settled_.wait(
      lock, [&] { return closed_ || lane.in_flight.size() < kWindow || interruptions_ != seen; });
  CheckOpen();
  rpc->envelope.sequence = ++lane.sent;
  lane.in_flight[lane.sent] = rpc->envelope.table_id;
  Dispatch(std::move(rpc), lock);
}

void Channel::Settle(const Envelope& envelope) {
  {
    std::lock_guard lock(mutex_);
    lanes_[envelope.server].in_flight.erase(envelope.sequence);
  }
  settled_.notify_all();
}

void Channel::Drain(uint64_t table_id) {
  CheckProcess();
  std::unique_lock lock(mutex_);
  const uint64_t seen = interruptions_;
  for (const Lane& lane : lanes_) {
    settled_.wait(lock, [&, last = lane.sent] {
      for (const auto& [number, table] : lane.in_flight) {
        if (table != table_id || number > last) continue;
        CheckInterruptions(seen);
        return false;
      }
      return true;
    });
  }
}

void Channel::Interrupt() {
  std::lock_guard lock(mutex_);
  ++interruptions_;
  settled_.notify_all();
}

void Channel::CheckInterruptions(uint64_t seen) const {
  if (interruptions_ != seen) Fail(Code::kCancelled, "the wait for a table server was interrupted");
}

std::shared_ptr<Rpc> Channel::Take() {
  std::unique_lock lock(mutex_);
  queued_.wait(lock, [&] { return closed_ || !queue_.empty(); });
  if (closed_) return nullptr;
  std::shared_ptr<Rpc> rpc = std::move(queue_.front());
  queue_.pop_front();
  return rpc;
}

void Channel::Close() {
  std::deque<std::shared_ptr<Rpc>> abandoned;
  {
    std::lock_guard lock(mutex_);
    closed_ = true;
    abandoned.swap(queue_);
  }
  lines_.Close();
  for (const auto& rpc : abandoned) rpc->Fail(Error(Code::kFailedPrecondition, kClosed));
  queued_.notify_all();
  settled_.notify_all();
}

}  // namespace tf_ps
