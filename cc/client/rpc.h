#ifndef CC_CLIENT_RPC_H_
#define CC_CLIENT_RPC_H_

#include <string_view>

#include "cc/client/messages.h"

namespace tf_ps {

// One request on its way. Whoever carries it ends it with Succeed or Fail, once.
class Rpc {
 public:
  virtual ~Rpc() = default;
  virtual bool is_push() const = 0;
  // Returns the request's size, and writes it if `out` is not null.
  virtual size_t Write(char* out) const = 0;
  virtual void Succeed(std::string_view response) = 0;
  virtual void Fail(const Error& error) = 0;

  Envelope envelope;
  int64_t on_line_since = 0;  // by Nanoseconds(); 0 if it has not been on a line
};

}  // namespace tf_ps

#endif  // CC_CLIENT_RPC_H_
