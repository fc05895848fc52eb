#ifndef CC_BASE_BUFFER_H_
#define CC_BASE_BUFFER_H_

#include <memory>
#include <string_view>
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

inline std::string_view ViewOf(const Buffer<char>& bytes) { return {bytes.data(), bytes.size()}; }

inline void Append(Buffer<char>& buffer, std::string_view bytes) {
  buffer.resize(buffer.size() + bytes.size());
  bytes.copy(buffer.data() + buffer.size() - bytes.size(), bytes.size());
}

inline Buffer<char> CopyOf(std::string_view bytes) {
  Buffer<char> copy;
  Append(copy, bytes);
  return copy;
}

}  // namespace tf_ps

#endif  // CC_BASE_BUFFER_H_
