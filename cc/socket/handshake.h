// How a data connection begins: TLS if any, the server's greeting, and then the client's key.
#ifndef CC_SOCKET_HANDSHAKE_H_
#define CC_SOCKET_HANDSHAKE_H_

#include <list>
#include <vector>

#include "cc/socket/event_loop.h"
#include "cc/socket/stream.h"

namespace tf_ps {

// What a client must be told over a channel that it trusts.
struct Offer {
  std::string greeting, key;
  std::string fingerprint;  // of the server's certificate. Empty without TLS.
};

// The client's part, which blocks. Throws kUnavailable if the peer says nothing for `seconds` or
// hangs up, and kFailedPrecondition if it is not the one that made the offer. That gets no key.
std::unique_ptr<Stream> Dial(Descriptor socket, const Offer& offer, double seconds);

// The server's part. All handshakes share one thread of their own, so that strangers take no time
// from those who are in, and the oldest gives way when there are too many.
class Listener {
 public:
  struct Settings {
    std::string greeting;
    std::vector<std::string> keys;  // all of one length
    std::optional<TlsContext> tls;
    size_t most_handshakes = 256;
  };
  // Gets the place of the client's key among `keys`.
  using OnAdmitted = std::function<void(std::unique_ptr<Stream>, size_t key)>;

  Listener(Descriptor socket, Settings settings, OnAdmitted on_admitted);
  ~Listener() { loop_->Stop(); }

 private:
  struct Stranger {
    std::unique_ptr<Stream> stream;
    int64_t deadline;
    std::string key;
    size_t key_bytes = 0;
    bool greeted = false;
  };
  using Strangers = std::list<Stranger>;  // the oldest first

  void Accept();
  void Advance(Strangers::iterator stranger);
  std::unique_ptr<Stream> Remove(Strangers::iterator stranger);
  void Tidy();

  const Descriptor socket_;
  const Settings settings_;
  const OnAdmitted on_admitted_;
  Strangers strangers_;
  const std::shared_ptr<EventLoop> loop_ = EventLoop::Make(1);
  Timer timer_{*loop_, [this] { Tidy(); }};
};

}  // namespace tf_ps

#endif  // CC_SOCKET_HANDSHAKE_H_
