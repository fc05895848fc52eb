#ifndef CC_SERVER_REQUEST_H_
#define CC_SERVER_REQUEST_H_

#include <atomic>
#include <functional>

#include "cc/net/bundle_messages.h"
#include "cc/socket/connection.h"

namespace tf_ps {

// What a client's token allows. The numbers are those of tf_ps/rpc/credentials.py.
enum class Right { kRead = 1, kWrite };

inline bool IsPostponement(const Status& status) { return status.code == int(Code::kUnavailable); }

// A Pull, a Push or a Bundle, from its arrival to its answer. While it waits for other requests it
// is parked, and holds no thread. One thread at a time works on it.
struct Request {
  // The response is empty unless the status is OK.
  using Reply = std::function<void(const Status& status, Buffer<char> response)>;
  // Set once nobody waits for the answer.
  using Abandoned = std::shared_ptr<std::atomic<bool>>;

  // Throws if the message is malformed, or needs more rights.
  void Parse();

  // The push `ahead` of the first that has no outcome yet, or null.
  const ReceivedPush* NextPush(size_t ahead = 0) const {
    return outcomes.size() + ahead < pushes.size() ? &pushes[outcomes.size() + ahead] : nullptr;
  }
  // The pushes that have no outcome yet are sent back, to come again.
  void Postpone(const Status& status) { outcomes.resize(pushes.size(), status); }
  bool is_postponed() const { return !outcomes.empty() && IsPostponement(outcomes.back()); }

  FrameHeader::Kind kind;
  Right right;
  Buffer<char> message;
  Reply reply;
  Abandoned abandoned;

  std::vector<ReceivedPush> pushes = {};
  std::vector<ReceivedPull> pulls = {};
  std::vector<Status> outcomes = {};  // of its pushes so far
};

using RequestPtr = std::shared_ptr<Request>;
// It keeps its request's message alive.
using PushPtr = std::shared_ptr<const ReceivedPush>;

// A push that is a request of its own, with nobody to answer.
PushPtr PushOf(Buffer<char> message);

}  // namespace tf_ps

#endif  // CC_SERVER_REQUEST_H_
