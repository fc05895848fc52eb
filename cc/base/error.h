#ifndef CC_BASE_ERROR_H_
#define CC_BASE_ERROR_H_

#include <sstream>
#include <stdexcept>
#include <string>

namespace tf_ps {

// The status codes that gRPC and TensorFlow share, with their numbers.
enum class Code : int {
  kCancelled = 1,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kUnauthenticated = 16,
};

// Why a healthy server says kUnavailable. As in protos/tf_ps.proto.
enum class Reason : int { kNone, kLoading, kRecovering, kBusy, kMissingPart, kNotPrimary };

class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message, Reason reason = Reason::kNone)
      : std::runtime_error(message), code_(code), reason_(reason) {}
  Code code() const { return code_; }
  Reason reason() const { return reason_; }

 private:
  Code code_;
  Reason reason_;
};

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void Fail(Code code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

// Refuses bad input with the message that `parts` spell.
template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Fail(Code::kInvalidArgument, parts...);
}

}  // namespace tf_ps

#endif  // CC_BASE_ERROR_H_
