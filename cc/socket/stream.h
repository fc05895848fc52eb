#ifndef CC_SOCKET_STREAM_H_
#define CC_SOCKET_STREAM_H_

#include <deque>
#include <optional>

#include "cc/base/buffer.h"
#include "cc/socket/descriptor.h"
#include "cc/socket/tls.h"

namespace tf_ps {

// A connected socket, with or without TLS, that never blocks. It is not thread-safe. Calls throw
// kUnavailable once the connection has ended.
class Stream {
 public:
  Stream(Descriptor socket, const TlsContext* tls);
  ~Stream() { Shut(); }

  int socket() const { return socket_; }

  // Takes a step of TLS's handshake, if there is one. Call it until it is true.
  bool Handshake();
  std::string PeerFingerprint() const { return tls_->PeerFingerprint(); }

  // Reads towards `size` bytes, of which `done` are there already, and says if that is all. It
  // reads ahead, so wait for the socket only after it has said no.
  bool ReadRest(char* out, size_t size, size_t& done);

  // These only queue.
  void Write(std::string_view bytes);
  void Write(Buffer<char> bytes);
  // Sends what there is room for.
  void Flush();
  bool has_unsent() const { return !unsent_.empty() || (tls_ && !tls_->records.empty()); }

  // Ends it for the peer, even if a forked child has a copy. What has arrived can still be read.
  void Shut();

 private:
  size_t ReadSome(char* out, size_t size);
  size_t Receive(char* out, size_t size);
  bool SendRest(std::string_view bytes, size_t& sent, bool more);
  void Encrypt();

  const Descriptor socket_;
  std::optional<TlsSession> tls_;
  Buffer<char> read_ahead_;   // without TLS, which has its own
  std::string_view unread_;   // of that
  bool was_drained_ = false;  // by that read, so another would find nothing
  std::deque<Buffer<char>> unsent_;
  size_t taken_ = 0;         // of the first of those
  size_t records_sent_ = 0;  // bytes
};

}  // namespace tf_ps

#endif  // CC_SOCKET_STREAM_H_
