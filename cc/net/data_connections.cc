#include "cc/net/data_connections.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "cc/base/meters.h"

namespace tf_ps {

DataConnections::DataConnections(size_t servers, GiveBack give_back)
    : give_back_(std::move(give_back)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      connections_(servers) {
  if (wake_ < 0) Fail(Code::kFailedPrecondition, "cannot connect: ", std::strerror(errno));
}

DataConnections::~DataConnections() { close(wake_); }

bool DataConnections::Send(const std::shared_ptr<Rpc>& rpc) {
  {
    std::lock_guard lock(mutex_);
    Connection& connection = connections_[rpc->envelope.server];
    if (connection.socket < 0) return false;
    rpc->on_connection_since = Nanoseconds();
    connection.under_way[++connection.queued] = rpc;
    if (std::exchange(woken_, true)) return true;
  }
  Wake();
  return true;
}

void DataConnections::Open(size_t server, int socket) {
  std::lock_guard lock(mutex_);
  if (closed_ || connections_.at(server).socket >= 0) return void(close(socket));
  connections_[server].socket = socket;
  Wake();
}

void DataConnections::Drop(size_t server) {
  std::lock_guard lock(mutex_);
  if (connections_.at(server).socket >= 0) shutdown(connections_[server].socket, SHUT_RDWR);
}

bool DataConnections::IsOpen(size_t server) {
  std::lock_guard lock(mutex_);
  return connections_.at(server).socket >= 0;
}

int64_t DataConnections::LongestWait(size_t server) {
  std::lock_guard lock(mutex_);
  const auto& under_way = connections_.at(server).under_way;
  return under_way.empty() ? 0 : Nanoseconds() - under_way.begin()->second->on_connection_since;
}

std::string DataConnections::Lsn(size_t server) {
  std::lock_guard lock(mutex_);
  return connections_.at(server).lsn;
}

void DataConnections::Close() {
  std::lock_guard lock(mutex_);
  closed_ = true;
  Wake();
}

void DataConnections::Wake() { eventfd_write(wake_, 1); }

void DataConnections::Run() {
  std::vector<pollfd> sockets(connections_.size() + 1, {wake_, POLLIN, 0});
  for (;;) {
    {
      std::lock_guard lock(mutex_);
      if (closed_) break;
      woken_ = false;
      for (size_t i = 0; i < connections_.size(); ++i) {
        const Connection& connection = connections_[i];
        const bool writes =
            connection.written < connection.queued || !connection.traffic.outgoing.empty();
        sockets[i] = {connection.socket, short(writes ? POLLIN | POLLOUT : POLLIN), 0};
      }
    }
    if (poll(sockets.data(), sockets.size(), -1) < 0) continue;
    if (eventfd_t count; sockets.back().revents) eventfd_read(wake_, &count);
    for (size_t i = 0; i < connections_.size(); ++i) {
      try {
        if (sockets[i].revents & ~POLLOUT) Read(connections_[i], sockets[i].fd);
        if (sockets[i].revents & POLLOUT) Write(connections_[i], sockets[i].fd);
      } catch (const std::exception&) {
        End(connections_[i]);
      }
    }
  }
  for (Connection& connection : connections_) End(connection);
}

// One frame a turn, so that the servers get their first pieces together.
void DataConnections::Write(Connection& connection, int socket) {
  Buffer<char>& frame = connection.traffic.outgoing;
  if (frame.empty()) {
    std::unique_lock lock(mutex_);
    const uint64_t id = ++connection.written;
    const std::shared_ptr<Rpc> rpc = connection.under_way.at(id);
    lock.unlock();
    const FrameHeader header{id, rpc->kind(), static_cast<uint32_t>(rpc->Write(nullptr))};
    frame.resize(sizeof header + header.size);
    std::memcpy(frame.data(), &header, sizeof header);
    rpc->Write(frame.data() + sizeof header);
    connection.traffic.sent = 0;
  }
  if (SendRest(socket, frame.data(), frame.size(), connection.traffic.sent)) frame = Buffer<char>();
}

void DataConnections::Read(Connection& connection, int socket) {
  FrameReader& reader = connection.traffic.reader;
  if (!reader.ReadHeader(socket)) return;
  const FrameHeader header = reader.header();
  connection.traffic.incoming.resize(header.size);
  if (!reader.ReadBody(socket, connection.traffic.incoming.data())) return;
  const Buffer<char> body = std::exchange(connection.traffic.incoming, {});
  const bool answered = header.kind == FrameHeader::kAnswer;

  std::unique_lock lock(mutex_);
  const std::shared_ptr<Rpc> rpc = connection.under_way.at(header.id);
  const std::string_view response(body.data(), body.size());
  if (answered) {
    const std::string_view lsn = rpc->LsnIn(response);
    if (!lsn.empty()) connection.lsn = lsn;
  }
  connection.under_way.erase(header.id);
  lock.unlock();
  if (answered) rpc->Succeed(response);
  if (!answered || rpc->has_failed_items()) give_back_(rpc);
}

void DataConnections::End(Connection& connection) {
  std::unique_lock lock(mutex_);
  if (connection.socket < 0) return;
  // The data connection stays open meanwhile, or a later request could pass those that it has to
  // wait for.
  while (!connection.under_way.empty()) {
    auto unanswered = std::exchange(connection.under_way, {});
    lock.unlock();
    for (auto& [id, rpc] : unanswered) give_back_(std::move(rpc));
    lock.lock();
  }
  // A forked child may hold a copy of the socket, which closing alone would leave connected.
  shutdown(connection.socket, SHUT_RDWR);
  close(std::exchange(connection.socket, -1));
  connection.written = connection.queued;
  connection.traffic = {};
}

}  // namespace tf_ps
