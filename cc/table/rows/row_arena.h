#ifndef CC_TABLE_ROWS_ROW_ARENA_H_
#define CC_TABLE_ROWS_ROW_ARENA_H_

#include <algorithm>
#include <cstring>
#include <vector>

#include "cc/base/error.h"
#include "cc/base/page_pool.h"
#include "cc/base/simd.h"
#include "cc/table/rows/row.h"

namespace tf_ps {

// In a shard, which has two arenas, a reference to a full row has this bit too.
constexpr uint32_t kFullBit = 1u << 31;

// Rows of one size, named by 31-bit references. A row moves only in Compact().
//
// Its first pages are smaller than the pool's, each a quarter of all before it, so that a table of
// few rows takes little more than their bytes.
class RowArena {
 public:
  // Each row has `stamp_bytes` more before its header, which row_bytes() counts.
  RowArena(PagePool& pool, size_t row_bytes, size_t stamp_bytes = 0)
      : pool_(&pool),
        stamp_bytes_(stamp_bytes),
        row_bytes_(stamp_bytes + row_bytes),
        rows_per_page_(pool.page_bytes() / row_bytes_) {
    while ((1u << slot_bits_) < rows_per_page_) ++slot_bits_;
  }

  size_t size() const { return size_; }
  size_t page_count() const { return pages_.size(); }
  size_t row_bytes() const { return row_bytes_; }
  size_t stamp_bytes() const { return stamp_bytes_; }
  size_t bytes() const { return size_ * row_bytes_; }

  // The rows that fit in without another page.
  size_t spare() const { return capacity_ - size_; }

  // At least this much memory is taken when `rows` are added.
  size_t BytesToAdd(size_t rows) const {
    if (rows <= spare()) return 0;
    const size_t missing = rows - spare();
    if (RowsOfNextPage() < rows_per_page_) return missing * row_bytes_;
    return (missing + rows_per_page_ - 1) / rows_per_page_ * pool_->page_bytes();
  }

  Row* Get(uint32_t ref) const {
    const uint32_t slot = ref & ((1u << slot_bits_) - 1);
    return reinterpret_cast<Row*>(pages_[ref >> slot_bits_] + slot * row_bytes_);
  }

  // References run from 0 to end(), with gaps that Next skips.
  uint32_t end() const { return end_; }
  uint32_t Next(uint32_t ref) const {
    const uint32_t mask = (1u << slot_bits_) - 1;
    return (ref & mask) + 1 == RowsOfPage(ref >> slot_bits_) ? (ref | mask) + 1 : ref + 1;
  }

  void PrefetchPageList() const { PrefetchLine(pages_.data()); }

  // Where a row's stamps begin.
  char* StartOf(Row& row) const { return row.At<char>(0) - stamp_bytes_; }

  uint32_t Allocate() {
    uint32_t ref = first_free_;
    if (ref != kNone) {
      first_free_ = Get(ref)->key;
    } else {
      if (end_ >> slot_bits_ == pages_.size()) AddPage();
      ref = std::exchange(end_, Next(end_));
      // The next rows will be wanted soon, and the hardware does not follow 64 such streams.
      PrefetchLine(Get(ref)->At<char>(0) + 4 * row_bytes_);
    }
    ++size_;
    return ref;
  }

  void Free(uint32_t ref) {
    Get(ref)->stage = Stage::kFree;
    if (ref < compacted_) Get(ref)->key = std::exchange(first_free_, ref);
    --size_;
  }

  // Calls `visit(row, ref)` for the rows from `ref` on, until it has used up `places`. Returns
  // where to go on.
  template <class Visit>
  uint32_t ForEachFrom(uint32_t ref, size_t& places, Visit visit) const {
    for (; places > 0 && ref < end_; --places, ref = Next(ref)) {
      if (Row* row = Get(ref); row->stage != Stage::kFree) visit(*row, ref);
    }
    return ref;
  }
  // Returns its number of places.
  template <class Visit>
  size_t ForEachInPage(size_t page, Visit visit) const {
    size_t places = RowsOfPage(page);
    ForEachFrom(page << slot_bits_, places, visit);
    return RowsOfPage(page);
  }
  template <class Visit>
  void ForEach(Visit visit) const {
    size_t places = end_;
    ForEachFrom(0, places, visit);
  }

  // Adds up to `count` rows that have not been used lately. A hand goes round, and takes one use
  // off each row that it passes: the CLOCK algorithm.
  void LeastUsed(size_t count, std::vector<Row*>& out) {
    uint32_t first_taken = kNone;
    for (count = std::min(count, size_); count > 0; hand_ = Next(hand_)) {
      if (hand_ >= end_) hand_ = 0;
      if (hand_ == first_taken) return;
      Row* row = Get(hand_);
      if (row->stage == Stage::kFree) continue;
      if (row->marks & kUses) {
        row->marks -= kOneUse;
        continue;
      }
      if (first_taken == kNone) first_taken = hand_;
      out.push_back(row), --count;
    }
  }

  // Until the compaction ends, only the free places that it has passed are used again.
  void BeginCompaction() { compacted_ = 0, first_free_ = kNone; }
  bool is_compacting() const { return compacted_ != kNone; }

  // Goes on for so many places. It fills each gap with the last row, and gives spare pages back. It
  // calls `preserve(ref)` before it fills or gives up a place, and `moved(row, from, to)` after.
  template <class Preserve, class Moved>
  void Compact(size_t places, Preserve preserve, Moved moved) {
    for (; places > 0 && compacted_ < end_; --places) {
      Row& row = *Get(compacted_);
      if (row.stage != Stage::kFree) {
        compacted_ = Next(compacted_);
        continue;
      }
      preserve(compacted_), preserve(Previous(end_));
      if (Row& last = *Get(end_ = Previous(end_)); last.stage != Stage::kFree) {
        std::memcpy(StartOf(row), StartOf(last), row_bytes_);
        moved(row, end_, compacted_);
      }
    }
    if (compacted_ >= end_) compacted_ = kNone;
    while (!pages_.empty() && (pages_.size() - 1) << slot_bits_ >= end_) RemovePage();
  }

  // Leaves it unfit for further use.
  void FreeAllPages() {
    while (!pages_.empty()) RemovePage();
  }

  // A copy of rows that have no stamps, with stamps of zero.
  RowArena WithStamps(size_t stamp_bytes) const {
    RowArena copy(*pool_, row_bytes_, stamp_bytes);
    ForEach([&](const Row& row, uint32_t) {
      Row* stamped = copy.Get(copy.Allocate());
      std::memset(copy.StartOf(*stamped), 0, stamp_bytes);
      std::memcpy(stamped, &row, row_bytes_);
    });
    return copy;
  }

 private:
  static constexpr uint32_t kNone = ~0u;
  static constexpr size_t kLeastPageBytes = 512;

  uint32_t RowsOfPage(size_t page) const {
    return page < small_pages_.size() ? small_pages_[page] : rows_per_page_;
  }

  uint32_t Previous(uint32_t ref) const {
    const uint32_t page = (ref - 1) >> slot_bits_;
    return std::min(ref, (page << slot_bits_) + RowsOfPage(page)) - 1;
  }

  uint32_t RowsOfNextPage() const {
    const size_t rows = std::max(capacity_ / 4, kLeastPageBytes / row_bytes_ + 1);
    return 2 * rows < rows_per_page_ ? rows : rows_per_page_;
  }

  size_t BytesOfPage(uint32_t rows) const {
    return rows < rows_per_page_ ? rows * row_bytes_ : pool_->page_bytes();
  }

  __attribute__((noinline)) void AddPage() {
    if (end_ >> 31) Fail(Code::kResourceExhausted, "the table is full; use more servers");
    const uint32_t rows = RowsOfNextPage();
    if (rows < rows_per_page_) small_pages_.reserve(small_pages_.size() + 1);  // both or neither
    pages_.push_back(static_cast<char*>(pool_->allocate(BytesOfPage(rows))) + stamp_bytes_);
    if (rows < rows_per_page_) small_pages_.push_back(rows);
    capacity_ += rows;
  }

  void RemovePage() {
    const uint32_t rows = RowsOfPage(pages_.size() - 1);
    pool_->deallocate(pages_.back() - stamp_bytes_, BytesOfPage(rows));
    pages_.pop_back();
    if (rows < rows_per_page_) small_pages_.pop_back();
    capacity_ -= rows;
  }

  PagePool* pool_;
  size_t stamp_bytes_, row_bytes_;
  uint32_t rows_per_page_;
  uint32_t slot_bits_ = 0, end_ = 0, first_free_ = kNone, hand_ = 0;
  uint32_t compacted_ = kNone;  // how far a compaction has come
  size_t size_ = 0, capacity_ = 0;
  std::vector<char*> pages_;           // the first header of each
  std::vector<uint32_t> small_pages_;  // the rows of each
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_ROW_ARENA_H_
