#include "cc/net/data_connections.h"

#include "cc/base/meters.h"
#include "cc/base/parallel.h"

namespace tf_ps {
namespace {

// A small push costs less to apply than to send alone, so it waits for the step's next pull. A
// larger one leaves at once: the server then applies it while the worker prepares that pull.
constexpr size_t kMostLingeringBytes = 32 << 10, kMostLingering = 4;
constexpr double kLingerSeconds = 0.002;
// Up to this, writing takes the caller less time than waking another thread for it would.
constexpr size_t kMostBytesOfCaller = 256 << 10;

}  // namespace

DataConnections::DataConnections(size_t servers, GiveBack give_back)
    : give_back_(std::move(give_back)), links_(servers) {}

bool DataConnections::Queue(const std::shared_ptr<Rpc>& rpc) {
  const size_t bytes = rpc->Write(nullptr);
  std::lock_guard lock(mutex_);
  Link& link = links_[rpc->envelope.server];
  if (!link.connection) return false;
  rpc->on_connection_since = Nanoseconds();
  link.under_way[++link.queued] = rpc;
  link.unwritten_bytes += bytes;
  return true;
}

void DataConnections::Send(size_t server, bool linger) {
  Link& link = links_[server];
  std::unique_lock lock(mutex_);
  if (link.written == link.queued) return;
  if (linger && link.unwritten_bytes <= kMostLingeringBytes &&
      link.queued - link.written < kMostLingering) {
    if (!std::exchange(is_lingering_, true)) linger_timer_->After(kLingerSeconds);
    return;
  }
  const bool is_small = link.unwritten_bytes <= kMostBytesOfCaller;
  lock.unlock();
  if (is_small) {
    if (std::unique_lock writing(link.writing, std::try_to_lock); writing) return Write(link);
  }
  loop_->Post([this, &link] {
    std::lock_guard writing(link.writing);
    Write(link);
  });
}

void DataConnections::EndLinger() {
  {
    std::lock_guard lock(mutex_);
    is_lingering_ = false;
  }
  for (size_t server = 0; server < links_.size(); ++server) Send(server);
}

void DataConnections::Write(Link& link) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Connection> connection = link.connection;
  while (link.written < link.queued) {
    const uint64_t id = link.written + 1;
    const std::shared_ptr<Rpc> rpc = link.under_way.at(id);
    lock.unlock();
    Buffer<char> body;
    try {
      body.resize(rpc->Write(nullptr));
    } catch (const std::bad_alloc&) {
      return connection->Close();
    }
    rpc->Write(body.data());
    lock.lock();
    link.written = id;
    link.unwritten_bytes -= body.size();
    const bool more = link.written < link.queued && body.size() <= kMostLingeringBytes;
    lock.unlock();
    connection->Send(id, rpc->kind(), std::move(body), more);
    lock.lock();
  }
}

void DataConnections::OnFrame(Link& link, Frame frame) {
  const bool answered = frame.header.kind == FrameHeader::kAnswer;
  std::unique_lock lock(mutex_);
  const auto found = link.under_way.find(frame.header.id);
  Require(found != link.under_way.end() && found->first <= link.written, "an answer to nothing");
  const std::shared_ptr<Rpc> rpc = found->second;
  if (answered) {
    const std::string_view lsn = rpc->LsnIn(ViewOf(frame.body));
    if (!lsn.empty()) link.lsn = lsn;
  } else if (!frame.body.empty()) {
    rpc->NoteFailedAttempt(ReadOutcome(ViewOf(frame.body)).status);
  }
  link.under_way.erase(found);
  lock.unlock();
  if (answered) rpc->Succeed(ViewOf(frame.body));
  if (!answered || rpc->has_failed_items()) give_back_(rpc);
}

void DataConnections::End(Link& link) {
  std::lock_guard writing(link.writing);
  std::unique_lock lock(mutex_);
  // The data connection stays open meanwhile, or a later request could pass those that it has to
  // wait for.
  while (!link.under_way.empty()) {
    auto unanswered = std::exchange(link.under_way, {});
    const uint64_t written = link.written;
    lock.unlock();
    for (auto& [id, rpc] : unanswered) {
      if (id <= written) rpc->NoteFailedAttempt({int(Code::kUnavailable)});
      give_back_(std::move(rpc));
    }
    lock.lock();
  }
  link.written = link.queued;
  link.unwritten_bytes = 0;
  link.connection = nullptr;
}

void DataConnections::Open(size_t server, std::unique_ptr<Stream> stream) {
  std::lock_guard lock(mutex_);
  Link& link = links_.at(server);
  if (closed_ || link.connection) return;
  if (!loop_) loop_ = EventLoop::Make(std::max<size_t>(ThreadCount(), 2));
  if (!linger_timer_) linger_timer_.emplace(*loop_, [this] { EndLinger(); });
  auto connection = std::make_shared<Connection>(loop_, std::move(stream), Connection::Options());
  connection->Start([this, &link](Frame frame) { OnFrame(link, std::move(frame)); },
                    [this, &link] { End(link); });
  link.connection = std::move(connection);
}

void DataConnections::Drop(size_t server) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Connection> connection = links_.at(server).connection;
  lock.unlock();
  if (connection) connection->Close();
}

bool DataConnections::IsOpen(size_t server) {
  std::lock_guard lock(mutex_);
  return links_.at(server).connection != nullptr;
}

int64_t DataConnections::LongestWait(size_t server) {
  std::lock_guard lock(mutex_);
  const auto& under_way = links_.at(server).under_way;
  return under_way.empty() ? 0 : Nanoseconds() - under_way.begin()->second->on_connection_since;
}

std::string DataConnections::Lsn(size_t server) {
  std::lock_guard lock(mutex_);
  return links_.at(server).lsn;
}

void DataConnections::Close() {
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true) || !loop_) return;
  }
  loop_->Stop();
  for (Link& link : links_) End(link);
}

}  // namespace tf_ps
