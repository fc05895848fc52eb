#ifndef CC_NET_RPC_H_
#define CC_NET_RPC_H_

#include <string_view>

#include "cc/net/bundle_messages.h"
#include "cc/socket/connection.h"

namespace tf_ps {

// Larger batches are split, so that encoding, sending and applying overlap.
constexpr size_t kRequestBytes = 4 << 20;

// One request on its way. Whoever carries it ends it with Succeed or Fail, once.
class Rpc {
 public:
  virtual ~Rpc() = default;
  virtual FrameHeader::Kind kind() const = 0;
  bool is_push() const { return kind() == FrameHeader::kPush; }
  // Whether nobody waits for it just now.
  virtual bool can_wait() const { return false; }
  // Returns the request's size, and writes it if `out` is not null.
  virtual size_t Write(char* out) const = 0;
  // The log sequence number in a response that came on a data connection, if there is one.
  virtual std::string_view LsnIn(std::string_view) const { return {}; }
  virtual void Succeed(std::string_view response) = 0;
  virtual void Fail(const Error& error) = 0;
  // Tells it how an attempt went wrong, whether or not another follows.
  virtual void NoteFailedAttempt(const Status&) {}
  // After Succeed: whether it is a bundle that has yet to be ended for some of its requests.
  virtual bool has_failed_items() const { return false; }

  Envelope envelope;
  int64_t on_connection_since = 0;  // by Nanoseconds(); 0 if it has not been on a data connection
};

}  // namespace tf_ps

#endif  // CC_NET_RPC_H_
