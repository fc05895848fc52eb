#include "cc/net/bundle.h"

#include <algorithm>

#include "cc/net/channel.h"

namespace tf_ps {
namespace {

thread_local Bundle* current = nullptr;

}  // namespace

Bundle::Bundle() : outer_(std::exchange(current, this)) {}

Bundle::~Bundle() {
  if (current == this) current = outer_;
  for (size_t i = sent_; i < held_.size(); ++i) {
    Rpc& rpc = *held_[i].rpc;
    if (rpc.is_push()) continue;
    rpc.Fail(Error(Code::kAborted, "a pull of table '" + rpc.envelope.table_name +
                                       "' was not sent, because its step had failed"));
  }
}

Bundle* Bundle::Current() { return current; }

void Bundle::Hold(std::shared_ptr<Channel> channel, std::shared_ptr<Rpc> rpc, size_t bytes) {
  // Now, so that Send does not fail with half of the requests gone.
  channel->CheckUsable();
  const uint64_t interruptions = channel->interruptions();
  held_.push_back({std::move(channel), std::move(rpc), bytes, interruptions});
}

bool Bundle::Holds(const Rpc& rpc) const {
  auto is_it = [&](const Held& held) { return held.rpc.get() == &rpc; };
  return std::any_of(held_.begin(), held_.end(), is_it) || (outer_ && outer_->Holds(rpc));
}

void Bundle::Send() {
  if (current != this) return;
  current = outer_;
  if (outer_) {
    outer_->held_.insert(outer_->held_.end(), held_.begin(), held_.end());
    return held_.clear();
  }
  const bool together = std::all_of(held_.begin(), held_.end(), [](const Held& held) {
    return held.channel->TakesBundles(held.rpc->envelope.server);
  });
  while (sent_ < held_.size()) SendRound(together);
  for (const Held& held : std::exchange(held_, {})) {
    if (held.rpc->is_push()) held.channel->CheckInterruptions(held.interruptions);
  }
}

// A round ends for all servers as soon as one's request is full. So a synchronous worker that waits
// for a window has sent all that came before, and two workers cannot wait for each other's parts.
void Bundle::SendRound(bool together) {
  struct Request {
    const Held* first;
    std::vector<std::shared_ptr<Rpc>> rpcs;
    size_t bytes = 0;
  };
  std::vector<Request> requests;
  size_t end = sent_;
  for (; end < held_.size() && (together || end == sent_); ++end) {
    const Held& held = held_[end];
    auto request = std::find_if(requests.begin(), requests.end(), [&](const Request& other) {
      return other.first->channel == held.channel &&
             other.first->rpc->envelope.server == held.rpc->envelope.server;
    });
    if (request == requests.end()) {
      request = requests.insert(request, {&held, {}});
    } else if (request->bytes + held.bytes > kRequestBytes ||
               request->rpcs.size() == kMostInBundle) {
      break;
    }
    request->rpcs.push_back(held.rpc);
    request->bytes += held.bytes;
  }
  for (Request& request : requests) {
    request.first->channel->Send(std::move(request.rpcs), request.first->interruptions);
  }
  sent_ = end;
}

}  // namespace tf_ps
