#ifndef CC_DISK_COLD_INDEX_H_
#define CC_DISK_COLD_INDEX_H_

#include <algorithm>
#include <cstdint>
#include <memory_resource>
#include <utility>
#include <vector>

#include "cc/base/simd.h"

namespace tf_ps {

// Where on disk the rows are whose hashes have a 32-bit position, and a byte of marks for each.
//
// It holds no keys, and yet can grow without reading any. Entries are in the order of their
// positions, each at or just after its place in proportion. It takes 10 to 15 bytes for each.
class ColdIndex {
 public:
  // The position, and then the location, which is never all ones.
  using Entry = uint64_t;
  static Entry EntryOf(uint32_t position, uint32_t location) {
    return Entry{position} << 32 | location;
  }

  explicit ColdIndex(std::pmr::memory_resource& memory) : entries_(&memory), marks_(&memory) {}

  size_t size() const { return size_; }

  // The next inserts, up to `count` entries in all, then need no memory.
  void Reserve(size_t count) {
    if (count > homes_ * kFullest) RebuildFor(count);
  }
  void Trim() {
    if (size_ < homes_ * kEmptiest) RebuildFor(size_);
  }

  void Prefetch(uint32_t position) const {
    if (size_) PrefetchLine(&entries_[Home(position)]);
  }

  void Insert(Entry entry, uint8_t marks) {
    const size_t at = LowerBound(entry);
    size_t gap = at;
    while (entries_[gap] != kVacant) ++gap;
    if (gap + 1 == entries_.size()) return Rebuild(homes_, 2 * slack_), Insert(entry, marks);
    std::copy_backward(&entries_[at], &entries_[gap], &entries_[gap] + 1);
    std::copy_backward(&marks_[at], &marks_[gap], &marks_[gap] + 1);
    entries_[at] = entry, marks_[at] = marks;
    ++size_;
  }

  // Null if it is absent. It holds until the next Insert or Erase.
  uint8_t* MarksOf(Entry entry) {
    if (size_ == 0) return nullptr;
    const size_t at = LowerBound(entry);
    return entries_[at] == entry ? &marks_[at] : nullptr;
  }

  void Erase(const uint8_t* marks) {
    size_t at = marks - marks_.data();
    for (; entries_[at + 1] != kVacant && Home(entries_[at + 1] >> 32) <= at; ++at) {
      entries_[at] = entries_[at + 1], marks_[at] = marks_[at + 1];
    }
    entries_[at] = kVacant;
    --size_;
  }

  // Vacant places have marks too, which mean nothing. Without a branch for them, this is
  // vectorised.
  template <class Change>
  void ChangeMarks(Change change) {
    for (uint8_t& marks : marks_) marks = change(marks);
  }

  // Calls `visit(entry, marks)` for the positions from `first` to `last`, in order.
  template <class Visit>
  void ForEach(uint32_t first, uint32_t last, Visit visit) {
    if (size_ == 0) return;
    for (size_t at = LowerBound(EntryOf(first, 0)), home = Home(last);; ++at) {
      if (entries_[at] == kVacant ? at >= home : entries_[at] >> 32 > last) return;
      if (entries_[at] != kVacant) visit(entries_[at], marks_[at]);
    }
  }

 private:
  static constexpr Entry kVacant = ~Entry{0};
  static constexpr double kFullest = 0.88, kFresh = 0.7, kEmptiest = 0.6;
  static constexpr size_t kLeastSlack = 16;

  size_t Home(uint32_t position) const { return (position * uint64_t{homes_}) >> 32; }

  size_t LowerBound(Entry entry) const {
    size_t at = Home(entry >> 32);
    while (entries_[at] < entry) ++at;
    return at;
  }

  void RebuildFor(size_t count) { Rebuild(count / kFresh, kLeastSlack + count / 256); }

  // After the last home come `slack` places for those that run over. The very last stays vacant.
  void Rebuild(size_t homes, size_t slack) {
    std::pmr::vector<Entry> entries(homes + slack, kVacant, entries_.get_allocator());
    std::pmr::vector<uint8_t> marks(entries.size(), marks_.get_allocator());
    for (size_t from = 0, to = 0; from < entries_.size(); ++from) {
      if (entries_[from] == kVacant) continue;
      to = std::max<size_t>(to, ((entries_[from] >> 32) * homes) >> 32);
      if (to + 1 == entries.size()) return Rebuild(homes, 2 * slack);
      entries[to] = entries_[from], marks[to++] = marks_[from];
    }
    entries_.swap(entries), marks_.swap(marks);
    homes_ = homes, slack_ = slack;
  }

  std::pmr::vector<Entry> entries_;
  std::pmr::vector<uint8_t> marks_;
  size_t homes_ = 0, slack_ = 0, size_ = 0;
};

}  // namespace tf_ps

#endif  // CC_DISK_COLD_INDEX_H_
