#include "cc/server/follower.h"

#include <poll.h>
#include <sys/socket.h>

#include "cc/base/meters.h"
#include "cc/base/parallel.h"
#include "cc/base/status.h"
#include "cc/server/wal/redo.h"

namespace tf_ps {
namespace {

constexpr size_t kBytesWorthSharing = 256 << 10;
constexpr double kClockDrift = 0.05;  // between two machines, at most
constexpr int kGlanceMilliseconds = 1000;

}  // namespace

bool Follower::Receive(int64_t deadline) {
  auto read = [&](char* out, size_t size) {
    for (size_t done = 0; !stream_->ReadRest(out, size, done); stream_->Flush()) {
      if (deadline && Nanoseconds() > deadline) Fail(Code::kUnavailable, "it has said nothing");
      pollfd watched{stream_->socket(), short(POLLIN | (stream_->has_unsent() ? POLLOUT : 0)), 0};
      poll(&watched, 1, kGlanceMilliseconds);
    }
  };
  try {
    read(reinterpret_cast<char*>(&frame_.header), sizeof frame_.header);
    frame_.body.clear();
    frame_.body.resize(frame_.header.size);
    read(frame_.body.data(), frame_.body.size());
    return !is_closed_;
  } catch (const Error&) {
    return false;
  }
}

std::string Follower::ReadHello(double seconds) {
  if (!Receive(Nanoseconds() + seconds * 1e9) || frame_.header.kind != Shipment::kHello) {
    Fail(Code::kUnavailable, "a server has opened a stream, and not said what for");
  }
  return std::string(ViewOf(frame_.body));
}

std::optional<std::pair<Shipment::Kind, Shipment>> Follower::Next(Journal& journal, bool is_whole) {
  if (std::exchange(owes_answer_, false)) Acknowledge(journal, is_whole), KeepInTail(journal);
  while (Receive()) {
    const auto kind = Shipment::Kind(frame_.header.kind);
    shipment_ = Shipment::Decode(ViewOf(frame_.body));
    if (kind == Shipment::kPushes || kind == Shipment::kCall) {
      Require(shipment_.position == journal.position() + 1, "change ", shipment_.position,
              " does not follow ", journal.position());
    }
    if (kind == Shipment::kCall || kind == Shipment::kSnapshot) {
      owes_answer_ = true;
      return std::pair{kind, shipment_};
    }
    if (kind == Shipment::kPushes) {
      ApplyPushes(journal, is_whole);
    } else {
      Acknowledge(journal, is_whole);
    }
    KeepInTail(journal);
  }
  return std::nullopt;
}

// The primary has applied them, so they cannot be refused, and it need not wait for that here.
void Follower::ApplyPushes(Journal& journal, bool is_whole) {
  const std::vector<Parts>& frames = shipment_.frames;
  std::vector<size_t> sizes;
  size_t bytes = 0;
  for (const Parts& parts : frames) {
    Require(parts.size() == 2, "a push's entry needs one payload");
    bytes += sizes.emplace_back(FrameBytes(parts));
  }
  std::lock_guard in_order(journal.write_lock);
  journal.ReserveRoom(bytes);
  journal.Write(frames);
  Acknowledge(journal, is_whole);
  try {
    ParallelForTasks(sizes, kBytesWorthSharing, [&](size_t i) {
      Redo(journal.tables(), shipment_.position + i, frames[i][0], frames[i][1]);
    });
  } catch (const std::exception& error) {
    journal.Halt(error.what());
  }
}

void Follower::Acknowledge(Journal& journal, bool is_whole) {
  if (is_whole && journal.is_synchronous()) journal.Flush();
  answered_ = Nanoseconds();
  const Buffer<char> body = Shipment{is_whole ? journal.position() : 0}.Encode();
  const FrameHeader header{frame_.header.id, Shipment::kAcknowledgement, uint32_t(body.size())};
  stream_->Write({reinterpret_cast<const char*>(&header), sizeof header});
  stream_->Write(ViewOf(body));
  Attempt([&] { stream_->Flush(); });  // the next read finds that it has ended
}

void Follower::KeepInTail(Journal& journal) {
  const auto kind = Shipment::Kind(frame_.header.kind);
  if (kind == Shipment::kPushes || kind == Shipment::kCall) {
    journal.tail()->Add({shipment_.position, journal.position(), kind, std::move(frame_.body)});
  }
  journal.tail()->DropUpTo(shipment_.committed);
}

void Follower::Close() {
  is_closed_ = true;
  shutdown(stream_->socket(), SHUT_RDWR);
}

double Follower::lease_left() const {
  const double left = (1 + kClockDrift) * kLeaseNanoseconds - (Nanoseconds() - answered_);
  return answered_ ? std::max(1e-9 * left, 0.0) : 0;
}

}  // namespace tf_ps
