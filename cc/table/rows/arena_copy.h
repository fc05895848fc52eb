#ifndef CC_TABLE_ROWS_ARENA_COPY_H_
#define CC_TABLE_ROWS_ARENA_COPY_H_

#include <string>
#include <vector>

#include "cc/table/rows/row_arena.h"

namespace tf_ps {

// An arena's rows as they were at one moment, copied a few at a time while the arena changes. A row
// that is about to change is copied ahead of its turn, so they come in no particular order.
class ArenaCopy {
 public:
  explicit ArenaCopy(const RowArena& arena) : arena_(arena), copied_(arena.end()) {}

  // Call this before a row is changed or freed, and before a place is filled or given up.
  void Preserve(uint32_t ref) {
    if (ref < next_ || ref >= copied_.size() || copied_[ref]) return;
    Append(ref);  // first, since it can run out of memory
    copied_[ref] = true;
  }

  // Copies rows until `bytes` of them wait to be taken, or there are no more.
  void Advance(size_t bytes = ~size_t{0}) {
    if (!done()) rows_.reserve(std::min(bytes, rows_.size() + arena_.bytes()) + arena_.row_bytes());
    for (; !done() && rows_.size() < bytes; next_ = arena_.Next(next_)) {
      if (next_ >= arena_.end()) return void(next_ = copied_.size());  // the rest was given up
      if (!copied_[next_]) Append(next_);
    }
  }

  // From then on the arena may change in any way.
  bool done() const { return next_ >= copied_.size(); }

  // Each row follows its stamps, as in the arena.
  std::string Take() { return std::exchange(rows_, {}); }

 private:
  void Append(uint32_t ref) {
    Row& row = *arena_.Get(ref);
    if (row.stage != Stage::kFree) rows_.append(arena_.StartOf(row), arena_.row_bytes());
  }

  const RowArena& arena_;
  std::vector<bool> copied_;  // by reference, ahead of `next_`
  uint32_t next_ = 0;
  std::string rows_;
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_ARENA_COPY_H_
