#ifndef CC_NET_PUSH_OUTCOME_H_
#define CC_NET_PUSH_OUTCOME_H_

#include <mutex>
#include <optional>
#include <string>

#include "cc/base/status.h"

namespace tf_ps {

// Whether an attempt that ended so is known to have changed no row. That says nothing of earlier
// attempts: a server that has restarted with another token refuses what it has already applied.
bool IsRefusal(const Status& status);

// What became of one update. It travels as several requests, and each is applied or refused on its
// own. Thread-safe.
class PushOutcome {
 public:
  PushOutcome(std::string table, size_t keys) : table_(std::move(table)), keys_(keys) {}

  // Call this for every request before the first is sent.
  void Expect() { ++outstanding_; }

  // Notes the end of a request for `keys` keys; `error` is null if it succeeded, and `is_in_doubt`
  // if some attempt of it may have changed rows. At the last one, returns the error to raise if any
  // failed.
  std::optional<Error> Note(size_t keys, const Error* error, bool is_in_doubt);

 private:
  const std::string table_;
  const size_t keys_;
  std::mutex mutex_;
  size_t outstanding_ = 0, applied_ = 0;
  bool is_in_doubt_ = false;
  std::optional<Error> first_error_;
};

}  // namespace tf_ps

#endif  // CC_NET_PUSH_OUTCOME_H_
