// TLS 1.3 through OpenSSL.
//
// A client trusts the one certificate whose fingerprint it was given, over a channel that it has
// verified already. So there are no authorities, names or dates here.
#ifndef CC_SOCKET_TLS_H_
#define CC_SOCKET_TLS_H_

#include <memory>
#include <string>

#include "cc/socket/openssl.h"

namespace tf_ps {

// Whether the system has OpenSSL. Without it, all below throws.
bool HasTls();

class TlsContext {
 public:
  static const TlsContext& OfClients();
  // From PEM files.
  static TlsContext OfServer(const std::string& chain, const std::string& key);
  // With a new key, which lives as long as this does.
  static TlsContext SelfSigned();

  // The SHA-256 of a server's certificate.
  std::string fingerprint() const;

 private:
  friend class TlsSession;
  explicit TlsContext(bool is_server);

  std::shared_ptr<openssl::SSL_CTX> context_;
  bool is_server_;
};

// One connection's. It reads a socket without blocking, and leaves what is to be sent in `records`.
// Calls throw kUnavailable once the connection has ended or makes no sense.
class TlsSession {
 public:
  TlsSession(const TlsContext& context, int socket);
  TlsSession(const TlsSession&) = delete;

  // Whether it is complete.
  bool Handshake();
  std::string PeerFingerprint() const;

  // Returns how many bytes there were, or 0 if none have arrived.
  size_t Read(char* out, size_t size);
  void Write(const char* bytes, size_t size);

  std::string records;

 private:
  static const openssl::BIO_METHOD* Method();
  // Whether the call succeeded. False if it waits for the socket.
  bool Check(int result) const;

  const int socket_;
  const std::unique_ptr<openssl::SSL, void (*)(openssl::SSL*)> ssl_;
};

}  // namespace tf_ps

#endif  // CC_SOCKET_TLS_H_
