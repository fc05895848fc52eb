#include "cc/socket/stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace tf_ps {
namespace {

// Less than this is copied together, to share a system call.
constexpr size_t kSmallBytes = 32 << 10, kReadAhead = 2 * kSmallBytes;
// It stays in the cache until it is sent, and the peer decrypts it while the next is encrypted.
constexpr size_t kEncryptedAtOnce = 384 << 10;

[[noreturn]] void FailForEnd() { Fail(Code::kUnavailable, "the connection has ended"); }

}  // namespace

Stream::Stream(Descriptor socket, const TlsContext* tls) : socket_(std::move(socket)) {
  auto set = [&](int level, int option, int value) {
    setsockopt(socket_, level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // As gRPC's pings do, these notice within 30 s that the peer's machine has gone.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 4);
  if (tls) tls_.emplace(*tls, socket_);
}

bool Stream::Handshake() {
  const bool is_complete = !tls_ || tls_->Handshake();
  Flush();
  return is_complete;
}

size_t Stream::ReadSome(char* out, size_t size) {
  if (tls_) return tls_->Read(out, size);
  if (unread_.empty()) {
    if (std::exchange(was_drained_, false)) return 0;
    if (size >= kSmallBytes) return Receive(out, size);
    read_ahead_.resize(kReadAhead);
    unread_ = {read_ahead_.data(), Receive(read_ahead_.data(), kReadAhead)};
    was_drained_ = !unread_.empty() && unread_.size() < kReadAhead;
  }
  const size_t read = unread_.copy(out, size);
  unread_.remove_prefix(read);
  if (unread_.empty()) read_ahead_ = Buffer<char>();  // so an idle connection takes no memory
  return read;
}

size_t Stream::Receive(char* out, size_t size) {
  const ssize_t received = recv(socket_, out, size, MSG_DONTWAIT);
  if (received < 0 && errno == EAGAIN) return 0;
  if (received <= 0) FailForEnd();
  return received;
}

bool Stream::ReadRest(char* out, size_t size, size_t& done) {
  for (size_t read; done < size; done += read) {
    if ((read = ReadSome(out + done, size - done)) == 0) return false;
  }
  return true;
}

void Stream::Write(std::string_view bytes) {
  if (bytes.empty()) return;
  if (unsent_.empty() || unsent_.back().size() >= kSmallBytes) {
    unsent_.emplace_back().reserve(2 * kSmallBytes);
  }
  Append(unsent_.back(), bytes);
}

void Stream::Write(Buffer<char> bytes) {
  bytes.size() < kSmallBytes ? Write(ViewOf(bytes)) : unsent_.push_back(std::move(bytes));
}

bool Stream::SendRest(std::string_view bytes, size_t& sent, bool more) {
  const int flags = MSG_DONTWAIT | MSG_NOSIGNAL | (more ? MSG_MORE : 0);
  for (ssize_t moved; sent < bytes.size(); sent += moved) {
    moved = send(socket_, bytes.data() + sent, bytes.size() - sent, flags);
    if (moved < 0 && errno == EAGAIN) return false;
    if (moved < 0) FailForEnd();
  }
  sent = 0;
  return true;
}

void Stream::Encrypt() {
  while (!unsent_.empty() && tls_->records.size() < kEncryptedAtOnce) {
    const std::string_view piece = ViewOf(unsent_.front()).substr(taken_, kEncryptedAtOnce);
    tls_->Write(piece.data(), piece.size());
    taken_ += piece.size();
    if (taken_ == unsent_.front().size()) unsent_.pop_front(), taken_ = 0;
  }
}

void Stream::Flush() {
  while (has_unsent()) {
    if (tls_) {
      if (tls_->records.empty()) Encrypt();
      if (!SendRest(tls_->records, records_sent_, false)) return;
      tls_->records.clear();
    } else {
      if (!SendRest(ViewOf(unsent_.front()), taken_, unsent_.size() > 1)) return;
      unsent_.pop_front();
    }
  }
}

void Stream::Shut() {
  shutdown(socket_, SHUT_RDWR);
  unsent_.clear();
  if (tls_) tls_->records.clear();
  taken_ = records_sent_ = 0;
}

}  // namespace tf_ps
