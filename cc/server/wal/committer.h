#ifndef CC_SERVER_WAL_COMMITTER_H_
#define CC_SERVER_WAL_COMMITTER_H_

#include "cc/server/sessions.h"
#include "cc/server/sync_steps.h"
#include "cc/server/wal/journal.h"

namespace tf_ps {

// Applies and journals the pushes of requests that have claimed their sessions, gives each its
// outcome, and releases the sessions. Thread-safe.
//
// It goes on with the pushes that follow in the same requests, so that a step's tables are updated
// side by side, with one write and one flush of the journal.
class Committer {
 public:
  Committer(const HostedTables& tables, Sessions& sessions, Journal* journal)
      : tables_(tables), sessions_(sessions), journal_(journal) {}

  // The request's next push is of one worker alone.
  void Apply(const RequestPtr& request);
  // It is a piece that SyncSteps holds.
  void Record(const RequestPtr& request);
  void Apply(const SyncSteps::Whole& step);
  // It fails with `status`.
  void Refuse(const RequestPtr& request, const Status& status);

 private:
  using Requests = std::vector<RequestPtr>;
  // What the next push of each of some requests amounts to.
  struct Change {
    enum class Kind { kPush, kSum, kPiece };
    Kind kind;
    std::vector<PushPtr> pieces;
    PushPtr push = nullptr;  // the one piece, or the sum
    Status status = {};
  };

  void Run(const Requests& requests, Change first);
  // Whether the requests' later pushes may follow.
  bool Commit(const Requests& requests, std::vector<Change> changes);
  void Sum(Change& change) const;
  void ApplyToTable(Change& change) const;
  Journal::Entry EntryOf(const Requests& requests, const Change& change) const;

  const HostedTables& tables_;
  Sessions& sessions_;
  Journal* const journal_;
};

}  // namespace tf_ps

#endif  // CC_SERVER_WAL_COMMITTER_H_
