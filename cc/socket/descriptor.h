#ifndef CC_SOCKET_DESCRIPTOR_H_
#define CC_SOCKET_DESCRIPTOR_H_

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "cc/base/error.h"

namespace tf_ps {

// Owns a file descriptor.
class Descriptor {
 public:
  // Takes the result of a system call, and throws if that failed.
  explicit Descriptor(int number) : number_(number) {
    if (number < 0)
      Fail(Code::kFailedPrecondition, "cannot open a file descriptor: ", std::strerror(errno));
  }
  Descriptor(Descriptor&& other) : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  operator int() const { return number_; }

 private:
  int number_;
};

}  // namespace tf_ps

#endif  // CC_SOCKET_DESCRIPTOR_H_
