#ifndef CC_TABLE_ROWS_SWEEP_H_
#define CC_TABLE_ROWS_SWEEP_H_

#include <functional>
#include <numeric>
#include <vector>

#include "cc/table/rows/row_arena.h"

namespace tf_ps {

// What is done to each row that a shard had at one moment, a page at a time while the shard is in
// use. A row that is about to be used has its turn early, so no request can tell that the sweep did
// not happen all at once. No row may move meanwhile.
//
// Pages take their turns in a scattered order. Rows of one age lie together and tend to go
// together, and a push that waits for room should not have to pass all the others first.
class Sweep {
 public:
  // It may change the row. If it returns false, the row is evicted.
  using Keep = std::function<bool(Row&)>;

  // Evictions are added to `evicted`, which is null if there can be none.
  Sweep(Keep keep, uint64_t* evicted, const RowArena& short_rows, const RowArena& full_rows)
      : keep(std::move(keep)),
        evicted(evicted),
        arenas_{&short_rows, &full_rows},
        had_turn_{std::vector<bool>(short_rows.end()), std::vector<bool>(full_rows.end())},
        short_pages_(short_rows.page_count()),
        pages_(short_pages_ + full_rows.page_count()),
        pages_left_(pages_),
        stride_(0.618 * pages_ + 1) {
    while (std::gcd(stride_, pages_) > 1) ++stride_;
  }

  // Whether the row at this place still waits for its turn. From now on it does not. Call it also
  // for a place that gets a new row.
  bool TakeTurn(uint32_t ref) {
    std::vector<bool>& had_turn = had_turn_[ref >> 31];
    const uint32_t place = ref & ~kFullBit;
    if (place >= had_turn.size() || had_turn[place]) return false;
    return had_turn[place] = true;
  }

  // Gives the rows of the next page their turns, adds those that must go to `doomed`, and returns
  // the page's number of places.
  size_t TakeNextPage(std::vector<uint32_t>& doomed) {
    const size_t page = --pages_left_ * stride_ % pages_;
    const bool full = page >= short_pages_;
    return arenas_[full]->ForEachInPage(page - full * short_pages_, [&](Row& row, uint32_t place) {
      const uint32_t ref = place | full * kFullBit;
      if (TakeTurn(ref) && !keep(row)) doomed.push_back(ref);
    });
  }
  bool done() const { return pages_left_ == 0; }

  Keep keep;
  uint64_t* evicted;

 private:
  // Of short and of full rows.
  const RowArena* arenas_[2];
  std::vector<bool> had_turn_[2];
  size_t short_pages_, pages_, pages_left_, stride_;
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_SWEEP_H_
