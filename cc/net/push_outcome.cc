#include "cc/net/push_outcome.h"

namespace tf_ps {

std::optional<Error> PushOutcome::Note(size_t keys, const Error* error) {
  std::lock_guard lock(mutex_);
  if (!error) {
    applied_ += keys;
  } else {
    unanswered_ |=
        error->code() != Code::kFailedPrecondition && error->code() != Code::kInvalidArgument;
    if (!first_error_) first_error_ = *error;
  }
  if (--outstanding_ > 0 || !first_error_) return std::nullopt;

  std::ostringstream message;
  message << "a queued update of table '" << table_ << "' failed: " << first_error_->what();
  if (unanswered_) {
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
