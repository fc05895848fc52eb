#include "cc/net/data_connections.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "cc/base/meters.h"

namespace tf_ps {

Lines::Lines(size_t servers, GiveBack give_back)
    : give_back_(std::move(give_back)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      lines_(servers) {
  if (wake_ < 0) Fail(Code::kFailedPrecondition, "cannot connect: ", std::strerror(errno));
}

Lines::~Lines() { close(wake_); }

bool Lines::Send(const std::shared_ptr<Rpc>& rpc) {
  {
    std::lock_guard lock(mutex_);
    Line& line = lines_[rpc->envelope.server];
    if (line.socket < 0) return false;
    rpc->on_line_since = Nanoseconds();
    line.under_way[++line.queued] = rpc;
    if (std::exchange(woken_, true)) return true;
  }
  Wake();
  return true;
}

void Lines::Open(size_t server, int socket) {
  std::lock_guard lock(mutex_);
  if (closed_ || lines_.at(server).socket >= 0) return void(close(socket));
  lines_[server].socket = socket;
  Wake();
}

void Lines::Cut(size_t server) {
  std::lock_guard lock(mutex_);
  if (lines_.at(server).socket >= 0) shutdown(lines_[server].socket, SHUT_RDWR);
}

bool Lines::IsOpen(size_t server) {
  std::lock_guard lock(mutex_);
  return lines_.at(server).socket >= 0;
}

int64_t Lines::LongestWait(size_t server) {
  std::lock_guard lock(mutex_);
  const auto& under_way = lines_.at(server).under_way;
  return under_way.empty() ? 0 : Nanoseconds() - under_way.begin()->second->on_line_since;
}

std::string Lines::Receipt(size_t server) {
  std::lock_guard lock(mutex_);
  return lines_.at(server).receipt;
}

void Lines::Close() {
  std::lock_guard lock(mutex_);
  closed_ = true;
  Wake();
}

void Lines::Wake() { eventfd_write(wake_, 1); }

void Lines::Run() {
  std::vector<pollfd> sockets(lines_.size() + 1, {wake_, POLLIN, 0});
  for (;;) {
    {
      std::lock_guard lock(mutex_);
      if (closed_) break;
      woken_ = false;
      for (size_t i = 0; i < lines_.size(); ++i) {
        const Line& line = lines_[i];
        const bool writes = line.written < line.queued || !line.traffic.outgoing.empty();
        sockets[i] = {line.socket, short(writes ? POLLIN | POLLOUT : POLLIN), 0};
      }
    }
    if (poll(sockets.data(), sockets.size(), -1) < 0) continue;
    if (eventfd_t count; sockets.back().revents) eventfd_read(wake_, &count);
    for (size_t i = 0; i < lines_.size(); ++i) {
      try {
        if (sockets[i].revents & ~POLLOUT) Read(lines_[i], sockets[i].fd);
        if (sockets[i].revents & POLLOUT) Write(lines_[i], sockets[i].fd);
      } catch (const std::exception&) {
        End(lines_[i]);
      }
    }
  }
  for (Line& line : lines_) End(line);
}

// One frame a turn, so that the servers get their first pieces together.
void Lines::Write(Line& line, int socket) {
  Buffer<char>& frame = line.traffic.outgoing;
  if (frame.empty()) {
    std::unique_lock lock(mutex_);
    const uint64_t id = ++line.written;
    const std::shared_ptr<Rpc> rpc = line.under_way.at(id);
    lock.unlock();
    const FrameHeader header{id, rpc->kind(), static_cast<uint32_t>(rpc->Write(nullptr))};
    frame.resize(sizeof header + header.size);
    std::memcpy(frame.data(), &header, sizeof header);
    rpc->Write(frame.data() + sizeof header);
    line.traffic.sent = 0;
  }
  if (SendRest(socket, frame.data(), frame.size(), line.traffic.sent)) frame = Buffer<char>();
}

void Lines::Read(Line& line, int socket) {
  FrameReader& reader = line.traffic.reader;
  if (!reader.ReadHeader(socket)) return;
  const FrameHeader header = reader.header();
  line.traffic.incoming.resize(header.size);
  if (!reader.ReadBody(socket, line.traffic.incoming.data())) return;
  const Buffer<char> body = std::exchange(line.traffic.incoming, {});
  const bool answered = header.kind == FrameHeader::kAnswer;

  std::unique_lock lock(mutex_);
  const std::shared_ptr<Rpc> rpc = line.under_way.at(header.id);
  const std::string_view response(body.data(), body.size());
  if (answered) {
    const std::string_view receipt = rpc->ReceiptIn(response);
    if (!receipt.empty()) line.receipt = receipt;
  }
  line.under_way.erase(header.id);
  lock.unlock();
  if (answered) rpc->Succeed(response);
  if (!answered || rpc->has_failed_items()) give_back_(rpc);
}

void Lines::End(Line& line) {
  std::unique_lock lock(mutex_);
  if (line.socket < 0) return;
  // The line stays open meanwhile, or a later request could pass those that it has to wait for.
  while (!line.under_way.empty()) {
    auto unanswered = std::exchange(line.under_way, {});
    lock.unlock();
    for (auto& [id, rpc] : unanswered) give_back_(std::move(rpc));
    lock.lock();
  }
  // A forked child may hold a copy of the socket, which closing alone would leave connected.
  shutdown(line.socket, SHUT_RDWR);
  close(std::exchange(line.socket, -1));
  line.written = line.queued;
  line.traffic = {};
}

}  // namespace tf_ps
