#ifndef CC_SERVER_WAL_JOURNAL_H_
#define CC_SERVER_WAL_JOURNAL_H_

#include <functional>

#include "cc/base/fair_mutex.h"
#include "cc/replication/backups.h"
#include "cc/server/hosted_tables.h"
#include "cc/server/session_state.h"
#include "cc/server/wal/log_file.h"

namespace tf_ps {

inline Error NotPrimary() {
  return Error(Code::kUnavailable, "This server is not the partition's primary just now",
               Reason::kNotPrimary);
}

// Puts a server's changes in one order, and each on its disk and on its backups, where it has
// those, before it is acknowledged.
//
// Holding the write lock, Reserve, make the change in memory, and Append it with its outcome. Then
// Commit. So a refused change leaves no trace, and a replay never meets one that it cannot apply.
// tf_ps/server/wal has the directory, its snapshots and the recovery.
class Journal {
 public:
  struct Entry {
    std::string fields;  // an Entry of protos/journal.proto, but for its evictions and its run
    Parts payloads;
  };
  // For the server's log.
  using Report = std::function<void(const char* event, const std::string& message)>;

  Journal(std::shared_ptr<const HostedTables> tables, std::string directory, bool synchronous,
          Report report);

  FairMutex write_lock;

  // Throws if the disk is full, after Stop, or between terms.
  void Reserve(size_t bytes);
  void Append(std::vector<Entry> entries);
  // All that has been appended is then safe, for one flush at most. False if the term ended first.
  bool Commit();
  // As Commit with --sync, whether or not the server has that.
  void Flush();

  // From now on it takes changes of its own only during a term as a primary.
  void Replicate();
  // The Dispatcher of the last term must have stopped.
  std::shared_ptr<Backups> BeginTerm(const std::vector<std::string>& in_sync);
  // Of the latest term. Null unless it is replicated.
  std::shared_ptr<Backups> backups() const { return std::atomic_load(&backups_); }
  // Throws if another primary may have newer rows. Call it before reading any.
  void CheckLease() const;
  // A backup's Reserve and Append, for frames as its primary wrote them.
  void ReserveRoom(size_t bytes);
  void Write(const std::vector<Parts>& frames);
  const std::shared_ptr<LogTail>& tail() const { return tail_; }

  // Memory has what the disk has not. A restart puts that right, and clients then send again.
  [[noreturn]] void Halt(std::string_view cause) const;

  // The log sequence number of the last change that is safe: its run and its position.
  std::string lsn() const;
  // Throws unless the changes that a client was told of are here.
  void CheckLsn(uint64_t run, uint64_t position) const;

  // In a recovery: a snapshot's State, and then each entry that follows.
  void Restore(std::string_view state, const Parts& pieces);
  void Note(uint64_t position, std::string_view entry, const Parts& payloads);
  // Calls `use(session_state)`.
  template <class Use>
  auto WithSessionState(Use use) const {
    std::lock_guard lock(mutex_);
    return use(session_state_);
  }

  // As LogFile's.
  LogFile::Closed SwitchTo(int descriptor, uint64_t position);
  uint64_t position() const { return file_.position(); }
  uint64_t flushes() const { return file_.flushes(); }

  double seconds_in_write() const { return file_.seconds_in_write(); }
  const HostedTables& tables() const { return *tables_; }
  bool is_synchronous() const { return synchronous_; }

  void Stop() { stopping_ = true; }
  void CheckNotStopping() const;

  // What a replay of the entries would take, in bytes or their worth.
  std::atomic<int64_t> work{0};

 private:
  struct Lsn {
    uint64_t position = 0, run = 0;
  };

  void AddOutcome(std::string& entry, bool names_run) const;

  const std::shared_ptr<const HostedTables> tables_;
  const std::string directory_;
  const bool synchronous_;
  const Report report_;
  const uint64_t run_;
  LogFile file_;
  const std::shared_ptr<LogTail> tail_ = std::make_shared<LogTail>();
  std::shared_ptr<Backups> backups_;
  bool is_full_ = false;
  std::atomic<bool> stopping_{false};

  mutable std::mutex mutex_;  // for those who do not hold the write lock
  SessionState session_state_;
  Lsn written_, safe_;
};

}  // namespace tf_ps

#endif  // CC_SERVER_WAL_JOURNAL_H_
