#ifndef CC_EMBEDDING_KEY_SET_H_
#define CC_EMBEDDING_KEY_SET_H_

#include <cstdint>
#include <optional>

#include "cc/base/buffer.h"

namespace tf_ps {

constexpr int32_t kPadding = -1;

// The distinct keys of a batch, numbered in the order in which they first appear.
class KeySet {
 public:
  // `expected` keys fit without a rehash.
  KeySet(std::optional<uint64_t> padding_id, size_t expected);

  // Sets index[i] to the number of ids[i], or to kPadding.
  void Add(const uint64_t* ids, size_t count, int32_t* index);

  // The key's number, or kPadding if it is absent.
  int32_t Find(uint64_t key) const;

  size_t size() const { return size_; }
  const uint64_t* keys() const { return keys_.data(); }

 private:
  void Reserve(size_t count);

  std::optional<uint64_t> padding_id_;
  Buffer<int32_t> slots_;  // a key's number, or -1
  Buffer<uint64_t> keys_;
  size_t size_ = 0;
};

}  // namespace tf_ps

#endif  // CC_EMBEDDING_KEY_SET_H_
