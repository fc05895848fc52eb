#include "cc/replication/backups.h"

#include "cc/base/meters.h"

namespace tf_ps {
namespace {

constexpr double kHeartbeatSeconds = 0.1;
// A new copy that falls further behind is given up, or it would fill the primary's memory.
constexpr size_t kMostTailBytes = size_t{1} << 30;

[[noreturn]] void FailEnded() { Fail(Code::kUnavailable, "the stream to it has ended"); }

void Send(Connection& connection, Shipment::Kind kind, Buffer<char> message) {
  connection.Send(Nanoseconds(), kind, std::move(message));
}

}  // namespace

Backups::Backups(std::shared_ptr<LogTail> tail, uint64_t position,
                 const std::vector<std::string>& in_sync)
    : tail_(std::move(tail)), position_(position) {
  for (const std::string& name : in_sync) {
    const BackupPtr backup = backups_[name] = std::make_shared<Backup>();
    backup->heard = Nanoseconds();
    backup->is_awaited = true;
  }
  heartbeat_.Every(kHeartbeatSeconds);
}

const Backups::BackupPtr& Backups::Find(const std::string& name) const {
  const auto found = backups_.find(name);
  if (has_ended_ || found == backups_.end() || found->second->is_broken) FailEnded();
  return found->second;
}

void Backups::Connect(const BackupPtr& backup, std::unique_ptr<Stream> stream,
                      std::string_view hello) {
  backup->connection =
      std::make_shared<Connection>(loop_, std::move(stream), Connection::Options{64, false, true});
  // Weakly, since the backup holds the connection, and that these.
  const std::weak_ptr<Backup> weak = backup;
  backup->connection->Start(
      [this, weak](Frame frame) {
        if (const BackupPtr held = weak.lock()) OnAcknowledgement(*held, frame);
      },
      [this, weak] {
        std::lock_guard lock(mutex_);
        if (const BackupPtr held = weak.lock()) Break(*held);
      });
  Send(*backup->connection, Shipment::kHello, CopyOf(hello));
}

void Backups::Resume(const std::string& name, std::unique_ptr<Stream> stream,
                     std::string_view hello, uint64_t position) {
  std::lock_guard lock(mutex_);
  const BackupPtr& backup = Find(name);
  if (tail_->ForEach(position, position_, [](const auto&) {}) != position_) {
    Fail(Code::kFailedPrecondition, "it lacks changes that are no longer at hand");
  }
  Connect(backup, std::move(stream), hello);
  backup->sent = position;
  SendUpTo(*backup, position_);
  Send(*backup->connection, Shipment::kHeartbeat, {});
}

void Backups::BeginCopy(const std::string& name, std::unique_ptr<Stream> stream,
                        std::string_view hello) {
  std::lock_guard lock(mutex_);
  const auto [at, is_new] = backups_.emplace(name, std::make_shared<Backup>());
  Require(is_new, "server ", name, " is a backup already");
  Connect(Find(name), std::move(stream), hello);
  at->second->sent = position_;
  at->second->heard = Nanoseconds();
  at->second->is_copying = true;
}

void Backups::SendSnapshot(const std::string& name, uint64_t position,
                           const Shipment::Parts& parts) {
  Buffer<char> message = Shipment{position, 0, {parts}}.Encode();
  std::unique_lock lock(mutex_);
  const BackupPtr backup = Find(name);
  const std::shared_ptr<Connection> connection = backup->connection;
  lock.unlock();
  connection->AwaitSent();
  lock.lock();
  if (backup->is_broken) FailEnded();
  SendUpTo(*backup, position);
  TrimTail();
  lock.unlock();
  Send(*connection, Shipment::kSnapshot, std::move(message));
}

void Backups::EndCopy(const std::string& name) {
  std::lock_guard lock(mutex_);
  Backup& backup = *Find(name);
  backup.is_copying = false;
  SendUpTo(backup, position_);
}

uint64_t Backups::BeginAwaiting(const std::string& name) {
  std::lock_guard lock(mutex_);
  Find(name)->is_awaited = true;
  return position_;
}

void Backups::Remove(const std::string& name) {
  std::lock_guard lock(mutex_);
  if (const auto removed = backups_.extract(name)) Break(*removed.mapped());
  TrimTail();
  changed_.notify_all();
}

std::map<std::string, Backups::State> Backups::states() const {
  std::map<std::string, State> states;
  std::lock_guard lock(mutex_);
  for (const auto& [name, backup] : backups_) {
    const double silence = 1e-9 * (Nanoseconds() - backup->heard);
    states[name] = {backup->acknowledged, silence, backup->is_awaited, backup->is_broken};
  }
  return states;
}

void Backups::Ship(Shipment::Kind kind, const std::vector<Shipment::Parts>& frames) {
  std::lock_guard lock(mutex_);
  const Shipment shipment{position_ + 1, Committed(), frames};
  position_ += frames.size();
  if (backups_.empty()) return;
  tail_->Add({shipment.position, position_, kind, shipment.Encode()});
  for (const auto& [name, backup] : backups_) {
    if (!backup->is_awaited && tail_->bytes() > kMostTailBytes) Break(*backup);
    if (backup->connection && !backup->is_copying) SendUpTo(*backup, position_);
  }
}

void Backups::SendUpTo(Backup& backup, uint64_t position) {
  backup.sent = tail_->ForEach(backup.sent, position, [&](const LogTail::Batch& batch) {
    Send(*backup.connection, batch.kind, CopyOf(ViewOf(batch.message)));
  });
}

void Backups::Break(Backup& backup) {
  backup.is_broken = true;
  if (const auto connection = std::exchange(backup.connection, nullptr)) connection->Close();
}

uint64_t Backups::Committed() const {
  uint64_t committed = position_;
  for (const auto& [name, backup] : backups_) {
    if (backup->is_awaited) committed = std::min(committed, backup->acknowledged);
  }
  return committed;
}

void Backups::TrimTail() {
  uint64_t needless = Committed();
  for (const auto& [name, backup] : backups_) {
    if (backup->is_broken) continue;
    needless = std::min(needless, backup->is_copying ? backup->sent : backup->acknowledged);
  }
  tail_->DropUpTo(needless);
}

void Backups::OnAcknowledgement(Backup& backup, const Frame& frame) {
  const uint64_t position = Shipment::Decode(ViewOf(frame.body)).position;
  std::lock_guard lock(mutex_);
  Require(frame.header.kind == Shipment::kAcknowledgement && position <= backup.sent,
          "a backup has acknowledged what it was not sent");
  backup.acknowledged = position;
  backup.heard = frame.header.id;
  TrimTail();
  changed_.notify_all();
}

void Backups::SendHeartbeats() {
  std::lock_guard lock(mutex_);
  for (const auto& [name, backup] : backups_) {
    if (!backup->connection || backup->connection->has_unsent()) continue;
    Send(*backup->connection, Shipment::kHeartbeat, Shipment{0, Committed()}.Encode());
  }
}

bool Backups::Await(uint64_t position) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_ended_ || Committed() >= position; });
  return !has_ended_;
}

bool Backups::HasLease() const {
  std::lock_guard lock(mutex_);
  const int64_t since = Nanoseconds() - kLeaseNanoseconds;
  return !has_ended_ && std::all_of(backups_.begin(), backups_.end(), [&](const auto& each) {
    return !each.second->is_awaited || (each.second->acknowledged && each.second->heard > since);
  });
}

void Backups::End(double seconds) {
  std::unique_lock lock(mutex_);
  const auto deadline = std::chrono::system_clock::now() + std::chrono::duration<double>(seconds);
  changed_.wait_until(lock, deadline, [&] { return has_ended_ || Committed() >= position_; });
  has_ended_ = true;
  for (const auto& [name, backup] : backups_) Break(*backup);
  changed_.notify_all();
  lock.unlock();
  loop_->Stop();
}

}  // namespace tf_ps
