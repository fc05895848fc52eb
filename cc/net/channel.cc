#include "cc/net/channel.h"

#include <unistd.h>

#include <algorithm>
#include <random>

#include "cc/net/bundle_rpc.h"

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
      windows_(servers),
      connections_(servers, [this](std::shared_ptr<Rpc> rpc) { Enqueue(std::move(rpc)); }) {}

void Channel::CheckProcess() const {
  if (process_ == getpid()) return;
  Fail(Code::kFailedPrecondition,
       "this table was connected before the process forked, and gRPC does not survive a fork. "
       "Start the child with multiprocessing's \"spawn\" method, and connect there.");
}

void Channel::CheckOpen() const {
  if (closed_) Fail(Code::kFailedPrecondition, kClosed);
}

void Channel::CheckUsable() {
  CheckProcess();
  std::lock_guard lock(mutex_);
  CheckOpen();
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

void Channel::Number(Window& window, Rpc& rpc, uint64_t request) {
  Envelope& envelope = rpc.envelope;
  if (rpc.is_push()) {
    envelope.sequence = ++window.sent;
    window.in_flight[window.sent] = {envelope.table_id, request};
  } else {
    auto is_of_table = [&](const auto& push) { return push.second.table_id == envelope.table_id; };
    const auto last = std::find_if(window.in_flight.rbegin(), window.in_flight.rend(), is_of_table);
    if (last != window.in_flight.rend()) envelope.sequence = last->first;
  }
  envelope.session = session_;
  envelope.settled = window.in_flight.empty() ? window.sent : window.in_flight.begin()->first - 1;
}

void Channel::Send(std::vector<std::shared_ptr<Rpc>> rpcs, uint64_t seen) {
  CheckProcess();
  auto is_push = [](const auto& rpc) { return rpc->is_push(); };
  if (rpcs.size() > 1) std::stable_partition(rpcs.begin(), rpcs.end(), is_push);
  const bool pushes = is_push(rpcs.front());
  std::shared_ptr<Rpc> request = rpcs.size() > 1 ? std::make_shared<BundleRpc>(rpcs) : rpcs.front();

  std::unique_lock lock(mutex_);
  Window& window = windows_[request->envelope.server];
  settled_.wait(lock, [&] {
    return !pushes || closed_ || window.requests < kWindow || interruptions_ != seen;
  });
  CheckOpen();
  window.requests += pushes;
  const uint64_t first = window.sent + 1;
  for (const auto& rpc : rpcs) Number(window, *rpc, first);
  // With the lock still held, so that requests leave in the order of their numbers.
  const bool is_for_grpc = !connections_.Queue(request);
  if (is_for_grpc) queue_.push_back(request);
  lock.unlock();
  if (is_for_grpc) return queued_.notify_one();
  auto can_wait = [](const auto& rpc) { return rpc->can_wait(); };
  connections_.Send(request->envelope.server, std::all_of(rpcs.begin(), rpcs.end(), can_wait));
}

void Channel::Settle(const Envelope& envelope) {
  {
    std::lock_guard lock(mutex_);
    Window& window = windows_[envelope.server];
    const uint64_t request = window.in_flight.at(envelope.sequence).request;
    window.in_flight.erase(envelope.sequence);
    const auto other = window.in_flight.lower_bound(request);
    if (other == window.in_flight.end() || other->second.request != request) --window.requests;
  }
  settled_.notify_all();
}

void Channel::NoteUncommittedRead(const Envelope& pull) {
  std::lock_guard lock(mutex_);
  Window& window = windows_[pull.server];
  window.read = std::max(window.read, pull.sequence);
}

void Channel::AwaitReadPushes() {
  CheckProcess();
  std::unique_lock lock(mutex_);
  const uint64_t seen = interruptions_;
  for (const Window& window : windows_) {
    settled_.wait(lock, [&, last = window.read] {
      return window.in_flight.empty() || window.in_flight.begin()->first > last || closed_ ||
             interruptions_ != seen;
    });
  }
}

void Channel::Drain(uint64_t table_id) {
  CheckProcess();
  for (size_t server = 0; server < servers(); ++server) connections_.Send(server);
  std::unique_lock lock(mutex_);
  const uint64_t seen = interruptions_;
  for (const Window& window : windows_) {
    settled_.wait(lock, [&, last = window.sent] {
      for (const auto& [number, push] : window.in_flight) {
        if (push.table_id != table_id || number > last) continue;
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
  connections_.Close();
  for (const auto& rpc : abandoned) rpc->Fail(Error(Code::kFailedPrecondition, kClosed));
  queued_.notify_all();
  settled_.notify_all();
}

}  // namespace tf_ps
