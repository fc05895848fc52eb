#include "cc/socket/tls.h"

#include <sys/socket.h>

#include <cerrno>

#include "cc/base/error.h"

namespace tf_ps {
namespace {

using namespace openssl;

// Many records of 16 KiB then share one system call.
constexpr size_t kReadAhead = 128 << 10;
// The fastest first, where the processor has AES.
constexpr char kCiphers[] = "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256";

const Api& Ssl() {
  if (!Find()) Fail(Code::kFailedPrecondition, "TLS needs OpenSSL 3 or 1.1.1, which is not here");
  return *Find();
}

// Also empties this thread's list of errors, which Python's ssl module shares.
std::string TakeError() {
  const char* reason = Ssl().ERR_reason_error_string(Ssl().ERR_get_error());
  Ssl().ERR_clear_error();
  return reason ? reason : "the connection has ended";
}

void Must(bool succeeded) {
  if (!succeeded) Fail(Code::kFailedPrecondition, "TLS cannot be set up: ", TakeError());
}

template <class T>
std::unique_ptr<T, void (*)(T*)> Own(T* object, void (*release)(T*)) {
  Must(object);
  return {object, release};
}

std::string FingerprintOf(const void* certificate) {
  unsigned char digest[64];
  unsigned int size = 0;
  Must(certificate &&
       Ssl().X509_digest(static_cast<const X509*>(certificate), Ssl().EVP_sha256(), digest, &size));
  return {digest, digest + size};
}

}  // namespace

bool HasTls() { return Find(); }

TlsContext::TlsContext(bool is_server)
    : context_(Own(Ssl().SSL_CTX_new(Ssl().TLS_method()), Ssl().SSL_CTX_free)),
      is_server_(is_server) {
  SSL_CTX* context = context_.get();
  Must(Ssl().SSL_CTX_ctrl(context, kCtrlSetMinProtoVersion, kTls13, nullptr) &&
       Ssl().SSL_CTX_set_ciphersuites(context, kCiphers) &&
       Ssl().SSL_CTX_set_num_tickets(context, 0));
  Ssl().SSL_CTX_ctrl(context, kCtrlSetReadAhead, 1, nullptr);
  Ssl().SSL_CTX_set_default_read_buffer_len(context, kReadAhead);
}

const TlsContext& TlsContext::OfClients() {
  static const TlsContext* context = new TlsContext(false);  // OpenSSL may end first at exit
  return *context;
}

TlsContext TlsContext::OfServer(const std::string& chain, const std::string& key) {
  TlsContext tls(true);
  Must(Ssl().SSL_CTX_use_certificate_chain_file(tls.context_.get(), chain.c_str()) == 1 &&
       Ssl().SSL_CTX_use_PrivateKey_file(tls.context_.get(), key.c_str(), kFiletypePem) == 1);
  return tls;
}

TlsContext TlsContext::SelfSigned() {
  const Api& ssl = Ssl();
  const auto generator = Own(ssl.EVP_PKEY_CTX_new_id(kEd25519, nullptr), ssl.EVP_PKEY_CTX_free);
  EVP_PKEY* generated = nullptr;
  Must(ssl.EVP_PKEY_keygen_init(generator.get()) == 1 &&
       ssl.EVP_PKEY_keygen(generator.get(), &generated) == 1);
  const auto key = Own(generated, ssl.EVP_PKEY_free);
  const auto certificate = Own(ssl.X509_new(), ssl.X509_free);
  TlsContext tls(true);
  Must(ssl.X509_gmtime_adj(ssl.X509_getm_notBefore(certificate.get()), 0) &&
       ssl.X509_gmtime_adj(ssl.X509_getm_notAfter(certificate.get()), 0) &&
       ssl.X509_set_pubkey(certificate.get(), key.get()) &&
       ssl.X509_sign(certificate.get(), key.get(), nullptr) &&
       ssl.SSL_CTX_use_certificate(tls.context_.get(), certificate.get()) == 1 &&
       ssl.SSL_CTX_use_PrivateKey(tls.context_.get(), key.get()) == 1);
  return tls;
}

std::string TlsContext::fingerprint() const {
  return FingerprintOf(Ssl().SSL_CTX_get0_certificate(context_.get()));
}

// OpenSSL's own socket BIO would make a system call for each record, and raise SIGPIPE.
const BIO_METHOD* TlsSession::Method() {
  static const BIO_METHOD* shared = [] {
    BIO_METHOD* method = Ssl().BIO_meth_new(kBioTypeSourceSink, "tf_ps");
    Must(method);
    Ssl().BIO_meth_set_read(method, [](BIO* bio, char* out, int size) -> int {
      const int socket = static_cast<TlsSession*>(Ssl().BIO_get_data(bio))->socket_;
      const ssize_t received = recv(socket, out, size, MSG_DONTWAIT);
      const bool waits = received < 0 && errno == EAGAIN;
      (waits ? Ssl().BIO_set_flags : Ssl().BIO_clear_flags)(bio, kBioFlagsRetryRead);
      return received;
    });
    Ssl().BIO_meth_set_write(method, [](BIO* bio, const char* bytes, int size) {
      try {
        static_cast<TlsSession*>(Ssl().BIO_get_data(bio))->records.append(bytes, size);
        return size;
      } catch (const std::bad_alloc&) {
        return -1;
      }
    });
    Ssl().BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) -> long { return command == kBioCtrlFlush; });
    return method;
  }();
  return shared;
}

TlsSession::TlsSession(const TlsContext& context, int socket)
    : socket_(socket), ssl_(Own(Ssl().SSL_new(context.context_.get()), Ssl().SSL_free)) {
  BIO* bio = Ssl().BIO_new(Method());
  Must(bio);
  Ssl().BIO_set_data(bio, this);
  Ssl().BIO_set_init(bio, 1);
  Ssl().SSL_set_bio(ssl_.get(), bio, bio);
  (context.is_server_ ? Ssl().SSL_set_accept_state : Ssl().SSL_set_connect_state)(ssl_.get());
}

bool TlsSession::Check(int result) const {
  if (result == 1) return true;
  if (Ssl().SSL_get_error(ssl_.get(), result) == kErrorWantRead) return false;
  Fail(Code::kUnavailable, TakeError());
}

bool TlsSession::Handshake() {
  Ssl().ERR_clear_error();
  return Check(Ssl().SSL_do_handshake(ssl_.get()));
}

std::string TlsSession::PeerFingerprint() const {
  return FingerprintOf(Ssl().OPENSSL_sk_value(Ssl().SSL_get_peer_cert_chain(ssl_.get()), 0));
}

size_t TlsSession::Read(char* out, size_t size) {
  size_t read = 0;
  return Check(Ssl().SSL_read_ex(ssl_.get(), out, size, &read)) ? read : 0;
}

void TlsSession::Write(const char* bytes, size_t size) {
  size_t written;
  if (!Check(Ssl().SSL_write_ex(ssl_.get(), bytes, size, &written))) {
    Fail(Code::kUnavailable, "the peer has left a TLS handshake unfinished");
  }
}

}  // namespace tf_ps
