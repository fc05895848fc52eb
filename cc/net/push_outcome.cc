#include "cc/net/push_outcome.h"

namespace tf_ps {

bool IsRefusal(const Status& status) {
  switch (Code(status.code)) {
    case Code::kInvalidArgument:
    case Code::kPermissionDenied:
    case Code::kFailedPrecondition:
    case Code::kUnimplemented:
    case Code::kUnauthenticated:
      return true;
    case Code::kUnavailable:  // a primary may lose its place after it has applied the push
      return status.reason != Reason::kNone && status.reason != Reason::kNotPrimary;
    default:
      return false;
  }
}

std::optional<Error> PushOutcome::Note(size_t keys, const Error* error, bool is_in_doubt) {
  std::lock_guard lock(mutex_);
  if (!error) {
    applied_ += keys;
  } else {
    is_in_doubt_ |= is_in_doubt;
    if (!first_error_) first_error_ = *error;
  }
  if (--outstanding_ > 0 || !first_error_) return std::nullopt;

  std::ostringstream message;
  message << "a queued update of table '" << table_ << "' failed: " << first_error_->what();
  if (is_in_doubt_) {
    message << " It reached " << applied_ << " of its " << keys_
            << " keys, and may have reached more.";
  } else if (applied_ > 0) {
    message << " It was applied in part, to " << applied_ << " of its " << keys_ << " keys.";
  } else {
    message << " No row was changed.";
  }
  return Error(first_error_->code(), message.str());
}

}  // namespace tf_ps
