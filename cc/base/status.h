#ifndef CC_BASE_STATUS_H_
#define CC_BASE_STATUS_H_

#include <string>

#include "cc/base/error.h"

namespace tf_ps {

// The outcome of a request, as a value.
struct Status {
  int code = 0;  // gRPC's
  std::string message = {};
  Reason reason = Reason::kNone;

  bool ok() const { return code == 0; }
};

// With one of the few codes that protos/tf_ps.proto lists.
inline Status StatusOf(const std::exception& thrown) {
  const auto* error = dynamic_cast<const Error*>(&thrown);
  if (!error) return {int(Code::kInternal), thrown.what()};
  const Code code = error->code();
  const bool is_listed = code == Code::kInvalidArgument || code == Code::kUnavailable ||
                         code == Code::kPermissionDenied;
  return {int(is_listed ? code : Code::kFailedPrecondition), error->what(), error->reason()};
}

template <class Work>
Status Attempt(Work work) {
  try {
    work();
    return {};
  } catch (const std::exception& error) {
    return StatusOf(error);
  }
}

}  // namespace tf_ps

#endif  // CC_BASE_STATUS_H_
