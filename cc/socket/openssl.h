// The functions of the system's OpenSSL, 3 or 1.1.1, that tls.cc calls.
//
// They are found at run time, so that neither building nor running tf_ps needs the library.
#ifndef CC_SOCKET_OPENSSL_H_
#define CC_SOCKET_OPENSSL_H_

#include <cstddef>
#include <cstdint>

namespace tf_ps::openssl {

struct BIO;
struct BIO_METHOD;
struct EVP_MD;
struct EVP_PKEY;
struct EVP_PKEY_CTX;
struct SSL;
struct SSL_CTX;
struct SSL_METHOD;
struct X509;

constexpr int kFiletypePem = 1, kTls13 = 0x0304, kEd25519 = 1087;
constexpr int kErrorWantRead = 2;
constexpr int kCtrlSetReadAhead = 41, kCtrlSetMinProtoVersion = 123;
constexpr int kBioCtrlFlush = 11, kBioFlagsRetryRead = 0x09, kBioTypeSourceSink = 0x0400;

#define TF_PS_OPENSSL_FUNCTIONS(F)                                                 \
  F(void, BIO_clear_flags, (BIO*, int))                                            \
  F(void*, BIO_get_data, (BIO*))                                                   \
  F(BIO_METHOD*, BIO_meth_new, (int, const char*))                                 \
  F(int, BIO_meth_set_ctrl, (BIO_METHOD*, long (*)(BIO*, int, long, void*)))       \
  F(int, BIO_meth_set_read, (BIO_METHOD*, int (*)(BIO*, char*, int)))              \
  F(int, BIO_meth_set_write, (BIO_METHOD*, int (*)(BIO*, const char*, int)))       \
  F(BIO*, BIO_new, (const BIO_METHOD*))                                            \
  F(void, BIO_set_data, (BIO*, void*))                                             \
  F(void, BIO_set_flags, (BIO*, int))                                              \
  F(void, BIO_set_init, (BIO*, int))                                               \
  F(void, ERR_clear_error, ())                                                     \
  F(unsigned long, ERR_get_error, ())                                              \
  F(const char*, ERR_reason_error_string, (unsigned long))                         \
  F(void, EVP_PKEY_CTX_free, (EVP_PKEY_CTX*))                                      \
  F(EVP_PKEY_CTX*, EVP_PKEY_CTX_new_id, (int, void*))                              \
  F(void, EVP_PKEY_free, (EVP_PKEY*))                                              \
  F(int, EVP_PKEY_keygen, (EVP_PKEY_CTX*, EVP_PKEY**))                             \
  F(int, EVP_PKEY_keygen_init, (EVP_PKEY_CTX*))                                    \
  F(const EVP_MD*, EVP_sha256, ())                                                 \
  F(long, SSL_CTX_ctrl, (SSL_CTX*, int, long, void*))                              \
  F(void, SSL_CTX_free, (SSL_CTX*))                                                \
  F(X509*, SSL_CTX_get0_certificate, (const SSL_CTX*))                             \
  F(SSL_CTX*, SSL_CTX_new, (const SSL_METHOD*))                                    \
  F(int, SSL_CTX_set_ciphersuites, (SSL_CTX*, const char*))                        \
  F(void, SSL_CTX_set_default_read_buffer_len, (SSL_CTX*, size_t))                 \
  F(int, SSL_CTX_set_num_tickets, (SSL_CTX*, size_t))                              \
  F(int, SSL_CTX_use_PrivateKey, (SSL_CTX*, EVP_PKEY*))                            \
  F(int, SSL_CTX_use_PrivateKey_file, (SSL_CTX*, const char*, int))                \
  F(int, SSL_CTX_use_certificate, (SSL_CTX*, X509*))                               \
  F(int, SSL_CTX_use_certificate_chain_file, (SSL_CTX*, const char*))              \
  F(int, SSL_do_handshake, (SSL*))                                                 \
  F(void, SSL_free, (SSL*))                                                        \
  F(int, SSL_get_error, (const SSL*, int))                                         \
  F(void*, SSL_get_peer_cert_chain, (const SSL*))                                  \
  F(SSL*, SSL_new, (SSL_CTX*))                                                     \
  F(int, SSL_read_ex, (SSL*, void*, size_t, size_t*))                              \
  F(void, SSL_set_accept_state, (SSL*))                                            \
  F(void, SSL_set_bio, (SSL*, BIO*, BIO*))                                         \
  F(void, SSL_set_connect_state, (SSL*))                                           \
  F(int, SSL_write_ex, (SSL*, const void*, size_t, size_t*))                       \
  F(void*, OPENSSL_sk_value, (const void*, int))                                   \
  F(const SSL_METHOD*, TLS_method, ())                                             \
  F(int, X509_digest, (const X509*, const EVP_MD*, unsigned char*, unsigned int*)) \
  F(void, X509_free, (X509*))                                                      \
  F(void*, X509_getm_notAfter, (const X509*))                                      \
  F(void*, X509_getm_notBefore, (const X509*))                                     \
  F(void*, X509_gmtime_adj, (void*, long))                                         \
  F(X509*, X509_new, ())                                                           \
  F(int, X509_set_pubkey, (X509*, EVP_PKEY*))                                      \
  F(int, X509_sign, (X509*, EVP_PKEY*, const EVP_MD*))

struct Api {
#define TF_PS_DECLARE(Result, name, parameters) Result(*name) parameters;
  TF_PS_OPENSSL_FUNCTIONS(TF_PS_DECLARE)
#undef TF_PS_DECLARE
};

// Null where there is no such library.
const Api* Find();

}  // namespace tf_ps::openssl

#endif  // CC_SOCKET_OPENSSL_H_
