#ifndef CC_DISK_EXTENTS_H_
#define CC_DISK_EXTENTS_H_

#include <algorithm>
#include <cstdint>
#include <map>

namespace tf_ps {

// A set of a file's bytes. Extents that touch are joined.
class Extents {
 public:
  // From the start of each to its end.
  const std::map<uint64_t, uint64_t>& ends() const { return ends_; }
  uint64_t bytes() const { return bytes_; }

  // None of it may be in the set.
  void Add(uint64_t start, uint64_t end) {
    bytes_ += end - start;
    if (auto next = ends_.extract(end)) end = next.mapped();
    auto before = ends_.lower_bound(start);
    if (before != ends_.begin() && (--before)->second == start) start = before->first;
    ends_[start] = end;
  }

  void Remove(uint64_t start, uint64_t end) {
    auto at = ends_.upper_bound(start);
    if (at != ends_.begin() && std::prev(at)->second > start) --at;
    while (at != ends_.end() && at->first < end) {
      const auto [from, to] = *at;
      at = ends_.erase(at);
      bytes_ -= std::min(to, end) - std::max(from, start);
      if (from < start) ends_[from] = start;
      if (to > end) ends_[end] = to;
    }
  }

 private:
  std::map<uint64_t, uint64_t> ends_;
  uint64_t bytes_ = 0;
};

}  // namespace tf_ps

#endif  // CC_DISK_EXTENTS_H_
