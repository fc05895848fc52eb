#include "cc/embedding/key_set.h"

#include <algorithm>

#include "cc/base/error.h"
#include "cc/base/hash.h"
#include "cc/base/simd.h"

namespace tf_ps {
namespace {

constexpr size_t kBlock = 256;
constexpr size_t kSlotsPerKey = 3;  // a collision is a mispredicted branch, so keep them rare

}  // namespace

KeySet::KeySet(std::optional<uint64_t> padding_id, size_t expected) : padding_id_(padding_id) {
  Reserve(expected + kBlock);
}

void KeySet::Reserve(size_t count) {
  if (count <= keys_.size()) return;
  Require(count < size_t{1} << 29, "a batch has too many distinct ids; split it");
  size_t slots = 1;
  while (slots < kSlotsPerKey * count) slots *= 2;
  keys_.resize(slots / kSlotsPerKey);
  slots_.assign(slots, -1);
  for (size_t number = 0; number < size_; ++number) {
    size_t slot = Mix(keys_[number]) & (slots - 1);
    while (slots_[slot] >= 0) slot = (slot + 1) & (slots - 1);
    slots_[slot] = number;
  }
}

void KeySet::Add(const uint64_t* ids, size_t count, int32_t* index) {
  const bool has_padding = padding_id_.has_value();
  const uint64_t padding = padding_id_.value_or(0);
  for (size_t start = 0; start < count; start += kBlock) {
    Reserve(size_ + kBlock);
    const size_t length = std::min(kBlock, count - start);
    const uint32_t mask = slots_.size() - 1;
    int32_t* const slots = slots_.data();
    uint64_t* const keys = keys_.data();
    // Hash first, probe later: the prefetches overlap.
    uint32_t homes[kBlock];
    for (size_t i = 0; i < length; ++i) {
      homes[i] = Mix(ids[start + i]) & mask;
      PrefetchLine(slots + homes[i]);
    }
    int32_t size = size_;
    for (size_t i = 0; i < length; ++i) {
      const uint64_t id = ids[start + i];
      if (has_padding && id == padding) {
        index[start + i] = kPadding;
        continue;
      }
      // New or seen cannot be predicted, so there is no branch on it: the id is written down as if
      // new, and a vacant slot leads to that copy.
      keys[size] = id;
      for (uint32_t slot = homes[i];; slot = (slot + 1) & mask) {
        const int32_t held = slots[slot], vacant = held >> 31;
        const int32_t number = (held & ~vacant) | (size & vacant);
        if (keys[number] != id) continue;
        index[start + i] = slots[slot] = number;
        size -= vacant;
        break;
      }
    }
    size_ = size;
  }
}

int32_t KeySet::Find(uint64_t key) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = Mix(key) & mask;
  while (slots_[slot] >= 0 && keys_[slots_[slot]] != key) slot = (slot + 1) & mask;
  return slots_[slot];
}

}  // namespace tf_ps
