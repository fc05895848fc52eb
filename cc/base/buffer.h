#ifndef CC_BASE_BUFFER_H_
#define CC_BASE_BUFFER_H_

#include <memory>
#include <vector>

namespace tf_ps {

template <class T>
struct LeaveUninitialized : std::allocator<T> {
  template <class U>
  struct rebind {
    using other = LeaveUninitialized<U>;
  };
  template <class U>
  void construct(U*) {}
  template <class U, class Value>
  void construct(U* place, Value&& value) {
    *place = value;
  }
};

// A vector of numbers that does not zero megabytes which are about to be overwritten.
template <class T>
using Buffer = std::vector<T, LeaveUninitialized<T>>;

}  // namespace tf_ps

#endif  // CC_BASE_BUFFER_H_
