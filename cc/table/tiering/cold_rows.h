#ifndef CC_TABLE_TIERING_COLD_ROWS_H_
#define CC_TABLE_TIERING_COLD_ROWS_H_

#include <functional>
#include <unordered_map>

#include "cc/disk/cold_index.h"
#include "cc/table/tiering/segment.h"
#include "cc/table/tiering/tier.h"

namespace tf_ps {

// A shrink's change to every row. Cold rows are not rewritten for it, but get it when they are
// read.
struct Pass {
  uint64_t ages;
  double decay;  // of the counts

  void ApplyTo(Row& row, bool has_counts) const {
    if (ages) row.unseen_days += row.unseen_days != 0xFFFF;
    if (decay == 1 || !has_counts) return;
    CountsIn(row).show *= decay;
    CountsIn(row).click *= decay;
  }
};

struct Totals {
  double show = 0, click = 0;
  std::unordered_map<int32_t, uint64_t> rows_by_slot;
};

class ColdSnapshot;

// The rows of a shard that are on disk. A row is here or in memory, never both, and does not change
// here but for its marks, which are in the index. Callers hold the shard's lock.
class ColdRows {
 public:
  // Among the marks in the index: the row's delta score counts as zero.
  static constexpr uint8_t kScoreSpent = kOneUse;

  // What an eviction has found out beforehand, without the lock. By serial number.
  using Verdicts = std::unordered_map<uint64_t, Verdict>;
  using OnEviction = std::function<void(uint64_t key, uint8_t marks)>;
  using Keep = std::function<bool(const Row&)>;

  ColdRows(std::pmr::memory_resource& memory, const RowLayout& layout, Tier& tier, uint64_t salt)
      : layout_(layout), tier_(tier), salt_(salt), index_(memory) {}

  size_t size() const { return index_.size(); }
  size_t full_rows() const { return full_rows_; }
  const Totals& totals() const { return totals_; }
  // These three need no lock.
  size_t dead_bytes() const { return dead_bytes_; }
  size_t segment_count() const { return segment_count_; }
  uint32_t PositionOf(uint64_t key) const;

  // Adds those whose position is from `first` to `last`.
  void Find(uint32_t first, uint32_t last, std::vector<ColdRef>& refs);
  void Prefetch(uint32_t position) const { index_.Prefetch(position); }

  // The row as it is now, or null if it has left since it was found. Throws if it is damaged.
  Row* Current(ColdBatch& batch, size_t i);
  // Call it with what Current gave.
  void Remove(const ColdRef& ref, const Row& row);
  // Calls `visit` with each row as it is now. It may change the marks, and nothing else.
  void Visit(std::vector<ColdRef> refs, const std::function<void(Row&)>& visit);
  // Leaves out those that are damaged.
  void ForEachReadable(const std::function<void(const Row&)>& visit);
  template <class Change>
  void ChangeMarks(Change change) {
    FinishEviction();
    index_.ChangeMarks(change);
  }

  // Takes rows of one size that are not here, with `stamp_bytes` before each. Throws, and changes
  // nothing, if the disk is full.
  void Add(std::vector<Row*> rows, size_t stamp_bytes);
  // With its dead rows. It needs no lock.
  ColdBatch ReadWhole(const SegmentPtr& segment) const;
  // Moves the live rows of whole segments of one size into a new one.
  void Merge(std::vector<ColdBatch>& segments, size_t stamp_bytes);

  void AddPass(Pass pass);
  const std::vector<Pass>& passes() const { return passes_; }
  std::vector<SegmentPtr> segments() const;

  // The rows of a segment that `keep` refuses after `passes`. It needs no lock. The places of those
  // that cannot be read are added to `damaged`.
  Verdict Judge(const SegmentPtr& segment, const std::vector<Pass>& passes, const Keep& keep,
                std::vector<uint32_t>& damaged) const;
  // Throws if one of these places has a live row.
  void CheckDead(const SegmentPtr& segment, const std::vector<uint32_t>& places);
  // The rows that `keep` refuses cannot be found from now on, but count until their turn. It reads
  // the segments that have no verdict, and keeps the rows that it cannot read.
  void BeginEviction(const Keep& keep, Verdicts verdicts, OnEviction on_eviction);
  bool is_evicting() const { return !evicting_.empty(); }
  // Goes on for so many rows. Returns false if there was nothing to do.
  bool AdvanceEviction(size_t rows);
  void FinishEviction() {
    while (AdvanceEviction(~size_t{0})) continue;
  }

  // What a shrink has prepared, which holds only under these settings and for this pass.
  struct Prepared {
    std::shared_ptr<const void> config;
    size_t passes = 0;
    Verdicts verdicts;
  } prepared;

 private:
  friend class ColdSnapshot;

  static ColdIndex::Entry EntryOf(const ColdRef& ref) {
    return ColdIndex::EntryOf(ref.position, ref.segment->number << 16 | ref.place);
  }
  uint8_t* MarksOf(const ColdRef& ref);
  void Erase(const ColdRef& ref);
  // Returns how many of these `rows` of its verdict were left.
  size_t Evict(const SegmentPtr& segment, size_t rows);
  void Subtract(double show, double click, int32_t slot);
  // Sorts the rows into the order that it gives them.
  SegmentPtr WriteSegment(std::vector<Row*>& rows, size_t stamp_bytes);
  void Index(const SegmentPtr& segment, const std::vector<Row*>& rows);
  void Install(const SegmentPtr& segment);

  const RowLayout layout_;
  Tier& tier_;
  const uint64_t salt_;
  ColdIndex index_;
  std::vector<SegmentPtr> segments_;  // by number, with gaps
  std::vector<SegmentPtr> evicting_;  // those that have a verdict
  OnEviction on_eviction_;
  ColdSnapshot* snapshot_ = nullptr;  // one that has yet to copy some of the index
  std::vector<Pass> passes_;
  Totals totals_;
  size_t full_rows_ = 0;
  std::atomic<size_t> dead_bytes_{0}, segment_count_{0};
};

// Brings a row as it was written up to date.
void CatchUp(Row& row, bool has_counts, const Segment& segment, const std::vector<Pass>& passes,
             uint8_t marks);

}  // namespace tf_ps

#endif  // CC_TABLE_TIERING_COLD_ROWS_H_
