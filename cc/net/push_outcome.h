#ifndef CC_NET_PUSH_OUTCOME_H_
#define CC_NET_PUSH_OUTCOME_H_

#include <mutex>
#include <optional>
#include <string>

#include "cc/base/error.h"

namespace tf_ps {

// What became of one update. It travels as several requests, and each is applied or refused on its
// own. Thread-safe.
class PushOutcome {
 public:
  PushOutcome(std::string table, size_t keys) : table_(std::move(table)), keys_(keys) {}

  // Call this for every request before the first is sent.
  void Expect() { ++outstanding_; }

  // Notes the end of a request for `keys` keys; `error` is null if it succeeded. At the last one,
  // returns the error to raise if any failed.
  std::optional<Error> Note(size_t keys, const Error* error);

 private:
  const std::string table_;
  const size_t keys_;
  std::mutex mutex_;
  size_t outstanding_ = 0, applied_ = 0;
  bool unanswered_ = false;
  std::optional<Error> first_error_;
};

}  // namespace tf_ps

#endif  // CC_NET_PUSH_OUTCOME_H_
