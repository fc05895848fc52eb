#include "cc/socket/handshake.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "cc/base/meters.h"

namespace tf_ps {
namespace {

constexpr int64_t kHandshakeNanoseconds = 5'000'000'000;

// In a time that does not tell where they differ.
bool AreSame(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  volatile char difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

[[noreturn]] void FailForStranger() {
  Fail(Code::kFailedPrecondition, "another program answers there");
}

}  // namespace

std::unique_ptr<Stream> Dial(Descriptor socket, const Offer& offer, double seconds) {
  const TlsContext* tls = offer.fingerprint.empty() ? nullptr : &TlsContext::OfClients();
  auto stream = std::make_unique<Stream>(std::move(socket), tls);
  const int64_t deadline = Nanoseconds() + seconds * 1e9;
  auto wait = [&] {
    const int64_t left = deadline - Nanoseconds();
    if (left <= 0) Fail(Code::kUnavailable, "it does not answer");
    pollfd watched{stream->socket(), short(stream->has_unsent() ? POLLOUT : POLLIN), 0};
    poll(&watched, 1, left / 1'000'000 + 1);
    stream->Flush();
  };
  while (!stream->Handshake()) wait();
  if (tls && stream->PeerFingerprint() != offer.fingerprint) FailForStranger();

  std::string greeting(offer.greeting.size(), 0);
  size_t received = 0;
  try {
    while (!stream->ReadRest(greeting.data(), greeting.size(), received)) wait();
  } catch (const Error&) {
    if (received == 0) throw;
  }
  if (!AreSame(greeting, offer.greeting)) FailForStranger();
  stream->Write(offer.key);
  stream->Flush();
  return stream;
}

Listener::Listener(Descriptor socket, Settings settings, OnAdmitted on_admitted)
    : socket_(std::move(socket)),
      settings_(std::move(settings)),
      on_admitted_(std::move(on_admitted)) {
  fcntl(socket_, F_SETFL, O_NONBLOCK);
  loop_->Watch(socket_, [this] { Accept(); });
  loop_->Arm(socket_, EPOLLIN);
  timer_.Every(0.5);
}

void Listener::Accept() {
  const int accepted = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC);
  if (accepted < 0 && errno != EAGAIN) return;  // out of descriptors, say: Tidy tries again
  loop_->Arm(socket_, EPOLLIN);
  if (accepted < 0) return;
  if (strangers_.size() >= settings_.most_handshakes) Remove(strangers_.begin());
  try {
    const TlsContext* tls = settings_.tls ? &*settings_.tls : nullptr;
    strangers_.push_back({std::make_unique<Stream>(Descriptor(accepted), tls),
                          Nanoseconds() + kHandshakeNanoseconds,
                          std::string(settings_.keys.at(0).size(), 0)});
    const auto stranger = std::prev(strangers_.end());
    loop_->Watch(accepted, [this, stranger] { Advance(stranger); });
    Advance(stranger);
  } catch (const std::exception&) {
    // Out of memory. The client goes on through gRPC, and dials again later.
  }
}

void Listener::Advance(Strangers::iterator stranger) {
  Stream& stream = *stranger->stream;
  std::string& key = stranger->key;
  try {
    if (!stranger->greeted && stream.Handshake()) {
      stream.Write(settings_.greeting);
      stranger->greeted = true;
    }
    stream.Flush();
    if (!stranger->greeted || !stream.ReadRest(key.data(), key.size(), stranger->key_bytes)) {
      return loop_->Arm(stream.socket(), stream.has_unsent() ? EPOLLOUT : EPOLLIN);
    }
  } catch (const std::exception&) {
    return void(Remove(stranger));
  }
  size_t place = 0;
  while (place < settings_.keys.size() && !AreSame(key, settings_.keys[place])) ++place;
  std::unique_ptr<Stream> admitted = Remove(stranger);
  try {
    if (place < settings_.keys.size()) on_admitted_(std::move(admitted), place);
  } catch (const std::exception&) {
    // As in Accept.
  }
}

std::unique_ptr<Stream> Listener::Remove(Strangers::iterator stranger) {
  std::unique_ptr<Stream> stream = std::move(stranger->stream);
  loop_->Unwatch(stream->socket());
  strangers_.erase(stranger);
  return stream;
}

void Listener::Tidy() {
  const int64_t now = Nanoseconds();
  while (!strangers_.empty() && strangers_.front().deadline < now) Remove(strangers_.begin());
  loop_->Arm(socket_, EPOLLIN);
}

}  // namespace tf_ps
