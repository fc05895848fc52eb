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

  // Evictions are added to `tally`, which is null if there can be none.
  Sweep(Keep keep, uint64_t* tally, const RowArena& short_rows, const RowArena& full_rows)
      : tally(tally),
        keep_(std::move(keep)),
        arenas_{&short_rows, &full_rows},
        had_turn_{std::vector<bool>(short_rows.end()), std::vector<bool>(full_rows.end())},
        short_pages_(short_rows.page_count()),
        pages_(short_pages_ + full_rows.page_count()),
        pages_left_(pages_),
        stride_(0.618 * pages_ + 1) {
    while (std::gcd(stride_, pages_) > 1) ++stride_;
  }

  // Unless it has had it. A row that must go is added to `doomed`.
  void GiveTurn(Row& row, uint32_t ref) {
    // A turn cannot be taken back, so it must not fail for lack of memory.
    if (doomed.size() == doomed.capacity()) doomed.reserve(2 * doomed.size() + 16);
    if (SpendTurn(ref) && !keep_(row)) doomed.push_back(ref);
  }
  // Returns whether the place's turn was still to come. A place that gets a new row needs none.
  bool SpendTurn(uint32_t ref) {
    std::vector<bool>& had_turn = had_turn_[ref >> 31];
    const uint32_t place = ref & ~kFullBit;
    if (place >= had_turn.size() || had_turn[place]) return false;
    return had_turn[place] = true;
  }

  // Gives the rows of the next page their turns, and returns its number of places.
  size_t PassPage() {
    const size_t page = (pages_left_ - 1) * stride_ % pages_;
    const bool full = page >= short_pages_;
    auto give_turn = [&](Row& row, uint32_t place) { GiveTurn(row, place | full * kFullBit); };
    const size_t places = arenas_[full]->ForEachInPage(page - full * short_pages_, give_turn);
    --pages_left_;
    return places;
  }
  bool done() const { return pages_left_ == 0; }

  uint64_t* tally;
  // Kept here, so that an eviction that fails for lack of memory is tried again.
  std::vector<uint32_t> doomed;

 private:
  Keep keep_;
  // Of short and of full rows.
  const RowArena* arenas_[2];
  std::vector<bool> had_turn_[2];
  size_t short_pages_, pages_, pages_left_, stride_;
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_SWEEP_H_
