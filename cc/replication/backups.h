#ifndef CC_REPLICATION_BACKUPS_H_
#define CC_REPLICATION_BACKUPS_H_

#include <map>
#include <string>

#include "cc/replication/log_tail.h"
#include "cc/socket/connection.h"

namespace tf_ps {

// A primary's backups during one term: it ships them its changes, and waits for those that are in
// sync. It never gives up on one by itself, since only etcd may say who is. Thread-safe.
class Backups {
 public:
  struct State {
    uint64_t acknowledged;  // a position; 0 until it has a whole copy and has said so
    double silence;         // the seconds since what it last answered was sent
    bool is_awaited, is_broken;
  };

  // The term begins after `position`.
  Backups(std::shared_ptr<LogTail> tail, uint64_t position,
          const std::vector<std::string>& in_sync);
  ~Backups() { End(0); }

  // Ships the changes after `position`. Throws if the tail no longer has them.
  void Resume(const std::string& name, std::unique_ptr<Stream> stream, std::string_view hello,
              uint64_t position);

  // A new copy. Call the first while holding the write lock under which its snapshot begins. The
  // changes then travel between the snapshot's frames, each before the first that holds it.
  void BeginCopy(const std::string& name, std::unique_ptr<Stream> stream, std::string_view hello);
  // Blocks while the backup is behind with reading. Throws once it has gone.
  void SendSnapshot(const std::string& name, uint64_t position, const Shipment::Parts& parts);
  void EndCopy(const std::string& name);

  // Later changes wait for it. Returns the position up to which earlier ones may not have.
  uint64_t BeginAwaiting(const std::string& name);
  void Remove(const std::string& name);
  std::map<std::string, State> states() const;

  // The next changes. Call it while holding the write lock.
  void Ship(Shipment::Kind kind, const std::vector<Shipment::Parts>& frames);
  // Until all in-sync backups have the changes up to `position`. False if the term ends first.
  bool Await(uint64_t position);
  // Whether it is sure that no other primary has begun.
  bool HasLease() const;

  // First gives the backups up to `seconds` to get all changes.
  void End(double seconds);
  bool has_ended() const { return has_ended_; }

 private:
  struct Backup {
    std::shared_ptr<Connection> connection;
    uint64_t sent = 0, acknowledged = 0;
    int64_t heard = 0;  // when what it last answered was sent, or else when it was added
    bool is_awaited = false, is_copying = false, is_broken = false;
  };
  using BackupPtr = std::shared_ptr<Backup>;

  // Callers of these hold the mutex.
  const BackupPtr& Find(const std::string& name) const;
  void Connect(const BackupPtr& backup, std::unique_ptr<Stream> stream, std::string_view hello);
  void SendUpTo(Backup& backup, uint64_t position);
  void Break(Backup& backup);
  uint64_t Committed() const;
  void TrimTail();

  void OnAcknowledgement(Backup& backup, const Frame& frame);
  void SendHeartbeats();

  const std::shared_ptr<LogTail> tail_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, BackupPtr> backups_;
  uint64_t position_;
  std::atomic<bool> has_ended_{false};
  const std::shared_ptr<EventLoop> loop_ = EventLoop::Make(2);
  Timer heartbeat_{*loop_, [this] { SendHeartbeats(); }};
};

}  // namespace tf_ps

#endif  // CC_REPLICATION_BACKUPS_H_
