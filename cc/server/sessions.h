#ifndef CC_SERVER_SESSIONS_H_
#define CC_SERVER_SESSIONS_H_

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "cc/server/request.h"

namespace tf_ps {

// Has each client's pushes applied once and in order, and holds pulls back until they can see them.
// Thread-safe.
//
// A request whose push is next claims its session, finishes that push and any that follow, and
// releases the session once they are safe. Only then do other requests see them as past, but for
// pulls that read uncommitted: to those a push is past once it is finished.
class Sessions {
 public:
  // Forgetting a session is safe: its next request says how far it had come.
  static constexpr size_t kMost = 1 << 15;

  // Gets a request that was parked, to try again. It must not call back.
  using Resume = std::function<void(RequestPtr)>;
  enum class ClaimResult { kPast, kClaimed, kParked };

  explicit Sessions(Resume resume) : resume_(std::move(resume)) {}

  // For the request's next push. If that is past, it gets its first outcome again.
  ClaimResult Claim(const RequestPtr& request);
  void Finish(const Envelope& push, const Status& outcome);
  // Resumes the pulls that need not wait for the release.
  void WakeUncommittedReads(uint64_t session);
  void Release(uint64_t session);

  // Whether the pushes that the pull must see are past. If not, `parked` waits for them, if given.
  bool IsReady(const ReceivedPull& pull, const RequestPtr& parked);
  // Whether all pushes before this one are past.
  bool IsNext(const Envelope& push);

  // The Session of protos/journal.proto, as it is once this push is applied; and back.
  std::string Record(const Envelope& push);
  void Restore(std::string_view record);

  std::vector<RequestPtr> TakeAbandoned();
  void ForgetIdle();
  size_t size();

 private:
  struct Session {
    bool IsPast(uint64_t number) const {
      return number <= done && !(claimed_from && claimed_from <= number);
    }

    uint64_t done = 0, claimed_from = 0;
    int64_t last_used = 0;
    std::map<uint64_t, Status> refusals;         // whose answers the client may not have
    std::multimap<uint64_t, RequestPtr> parked;  // by the push that each waits for
  };

  Session& Get(const Envelope& envelope);
  void Park(uint64_t id, Session& session, uint64_t number, const RequestPtr& request);
  void Wake(Session& session);

  const Resume resume_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, Session> sessions_;
  std::unordered_set<uint64_t> may_have_parked_;
};

}  // namespace tf_ps

#endif  // CC_SERVER_SESSIONS_H_
