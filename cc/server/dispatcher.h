#ifndef CC_SERVER_DISPATCHER_H_
#define CC_SERVER_DISPATCHER_H_

#include "cc/server/request_stats.h"
#include "cc/server/wal/committer.h"

namespace tf_ps {

// Serves pulls, pushes and bundles, whether they came through gRPC or on a data connection.
// Thread-safe.
class Dispatcher {
 public:
  struct Limits {
    size_t requests = 4096;   // at once
    double hold_seconds = 3;  // of a part of a synchronous step, for the other workers'
  };

  // A journal must have been recovered. If it is replicated, this serves for its present term.
  Dispatcher(std::shared_ptr<const HostedTables> tables, std::shared_ptr<Journal> journal,
             std::shared_ptr<RequestStats> stats, Limits limits);
  ~Dispatcher() { Stop(); }

  // Works on it as far as it can. Its reply comes once, on this thread or on one of the loop's.
  void Serve(RequestPtr request);

  // For the server's other calls, which count towards the same limit. Enter throws if it is busy.
  void Enter();
  void Leave() { --under_way_; }

  // Requests that have not been answered by then never are.
  void Stop() { loop_->Stop(); }

  const std::shared_ptr<EventLoop>& loop() const { return loop_; }
  RequestStats& stats() const { return *stats_; }
  std::string lsn() const { return journal_ ? journal_->lsn() : ""; }
  size_t sessions() { return sessions_.size(); }

 private:
  void Admit(const Request& request);
  void Resume(RequestPtr request);
  void Advance(const RequestPtr& request);
  // Both return false if the request has been parked.
  bool ApplyNextPush(const RequestPtr& request);
  bool AwaitPushes(const RequestPtr& request);
  Buffer<char> Respond(Request& request);
  Buffer<char> RespondToBundle(const Request& request);
  void Answer(Request& request, Status status, Buffer<char> response = {});
  void Tidy();

  const std::shared_ptr<const HostedTables> tables_;
  const std::shared_ptr<Journal> journal_;
  const std::shared_ptr<Backups> term_;
  const std::shared_ptr<RequestStats> stats_;
  const Limits limits_;
  std::atomic<size_t> under_way_{0};
  Sessions sessions_;
  SyncSteps sync_steps_;
  Committer committer_;
  const std::shared_ptr<EventLoop> loop_;
  Timer timer_;
};

}  // namespace tf_ps

#endif  // CC_SERVER_DISPATCHER_H_
