#ifndef CC_SERVER_SYNC_STEPS_H_
#define CC_SERVER_SYNC_STEPS_H_

#include <map>

#include "cc/server/request.h"

namespace tf_ps {

// Holds the workers' parts of synchronous steps until all are here. Thread-safe.
class SyncSteps {
 public:
  struct Whole {
    std::vector<PushPtr> pieces;       // in the order of the ranks
    std::vector<RequestPtr> requests;  // each with its rank's last piece as its next push
  };
  struct Overdue {
    RequestPtr request;
    Status status;
  };

  explicit SyncSteps(double hold_seconds) : hold_(hold_seconds * 1e9) {}

  // Both throw if the piece does not fit the others. This one is for those that have `more`.
  void AddPiece(PushPtr piece);
  // For the request's next push. The request is parked unless that makes its step whole.
  std::optional<Whole> AddLast(const RequestPtr& request);

  // Those that have waited too long. Their clients are told who is missing, and send them again.
  std::vector<Overdue> TakeOverdue();

 private:
  struct Waiting {
    RequestPtr request;
    int64_t deadline;
  };
  struct Step {
    uint64_t number;
    uint32_t size;
    std::map<uint32_t, std::vector<PushPtr>> pieces = {};  // by rank, without the last
    std::map<uint32_t, Waiting> waiting = {};
  };
  using Steps = std::map<std::pair<uint64_t, uint64_t>, Step>;  // by table and group

  Steps::iterator Place(const ReceivedPush& piece);

  const int64_t hold_;
  std::mutex mutex_;
  Steps steps_;
};

}  // namespace tf_ps

#endif  // CC_SERVER_SYNC_STEPS_H_
