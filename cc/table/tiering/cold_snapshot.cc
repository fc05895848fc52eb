#include "cc/table/tiering/cold_snapshot.h"

#include <numeric>

#include "cc/base/error.h"

namespace tf_ps {
namespace {

struct Header {
  uint64_t passes, segments, slots, entries, all_entries;
  double show, click;
};
struct SlotCount {
  int64_t slot, rows;
};

template <class T>
void Put(std::string& out, const T* values, size_t count) {
  out.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

template <class T>
std::vector<T> Take(std::string_view& in, uint64_t count) {
  Require(count <= in.size() / sizeof(T), "a snapshot of cold rows is cut short");
  std::vector<T> values(count);
  in.remove_prefix(in.copy(reinterpret_cast<char*>(values.data()), count * sizeof(T)));
  return values;
}

}  // namespace

void Pins::Add(const SegmentPtr& segment) {
  segments_.push_back(segment);
  if (std::find(files_.begin(), files_.end(), segment->file) == files_.end()) {
    files_.push_back(segment->file);
  }
}

void Pins::Release() {
  std::lock_guard lock(mutex_);
  segments_.clear(), files_.clear();
}

uint64_t Pins::dead_bytes() {
  std::lock_guard lock(mutex_);
  uint64_t bytes = 0;
  for (const SegmentPtr& segment : segments_)
    bytes += (segment.use_count() == 1) * segment->bytes();
  return bytes;
}

ColdSnapshot::ColdSnapshot(ColdRows& cold)
    : cold_(cold),
      layout_(cold.layout_),
      tier_(cold.tier_),
      segments_(cold.segments_),
      passes_(cold.passes_),
      totals_(cold.totals_),
      entries_(cold.size()),
      marks_(cold.size()) {
  if (!done()) cold.snapshot_ = this;
}

void ColdSnapshot::Preserve(ColdIndex::Entry entry, uint8_t marks) {
  const size_t number = entry >> 16 & 0xFFFF;
  const bool was_there = number < segments_.size() && segments_[number] == cold_.segments_[number];
  if (was_there && entry >> 32 >= next_position_)
    entries_[copied_] = entry, marks_[copied_++] = marks;
}

bool ColdSnapshot::CopyIndex(size_t entries) {
  if (cold_.snapshot_ != this) return false;
  const double share = std::min(1.0, double(entries) / entries_.size());
  const uint32_t last = std::min<uint64_t>(next_position_ + share * UINT32_MAX, UINT32_MAX);
  cold_.index_.ForEach(next_position_, last, [&](auto... found) { Preserve(found...); });
  next_position_ = uint64_t{last} + 1;
  if (last == UINT32_MAX) Abandon();
  return last < UINT32_MAX;
}

std::string ColdSnapshot::NextPiece(size_t bytes, Pins& pins) {
  Header header{};
  header.entries = std::min(bytes / 9 + 1, entries_.size() - next_);
  std::vector<SegmentFacts> facts;
  std::vector<SlotCount> slots;
  if (next_ == 0) {
    for (const SegmentPtr& segment : segments_) {
      if (segment) facts.push_back(*segment), pins.Add(segment);
    }
    for (const auto& [slot, rows] : totals_.rows_by_slot) slots.push_back({slot, int64_t(rows)});
    header = {passes_.size(),  facts.size(), slots.size(), header.entries,
              entries_.size(), totals_.show, totals_.click};
  }
  std::string piece;
  Put(piece, &header, 1), Put(piece, passes_.data(), header.passes);
  Put(piece, facts.data(), facts.size()), Put(piece, slots.data(), slots.size());
  Put(piece, &entries_[next_], header.entries), Put(piece, &marks_[next_], header.entries);
  next_ += header.entries;
  return piece;
}

void ColdSnapshot::NextRows(size_t bytes, const std::function<void(Row&)>& visit) {
  if (next_ == 0) {
    in_disk_order_.resize(entries_.size());
    std::iota(in_disk_order_.begin(), in_disk_order_.end(), 0);
    std::sort(in_disk_order_.begin(), in_disk_order_.end(), [&](uint32_t a, uint32_t b) {
      return uint32_t(entries_[a]) < uint32_t(entries_[b]);
    });
  }
  const size_t first = next_;
  next_ += std::min(bytes / layout_.full_bytes + 1, entries_.size() - next_);
  std::vector<ColdRef> refs;
  for (size_t i = first; i < next_; ++i) {
    const ColdIndex::Entry entry = entries_[in_disk_order_[i]];
    refs.push_back({segments_[entry >> 16 & 0xFFFF], 0, uint32_t(entry & 0xFFFF)});
  }
  ColdBatch batch(std::move(refs), layout_, tier_.reads);
  for (size_t i = 0; i < batch.size(); ++i) {
    Row* row = batch.row(i);
    if (!row) batch.FailForDamage(i);
    const uint8_t marks = marks_[in_disk_order_[first + i]];
    CatchUp(*row, layout_.has_counts(), *batch.refs[i].segment, passes_, marks);
    visit(*row);
  }
}

void ColdSnapshot::Read(ColdRows& cold, std::string_view piece, Pins& pins) {
  const Header header = Take<Header>(piece, 1)[0];
  const auto passes = Take<Pass>(piece, header.passes);
  const auto segments = Take<SegmentFacts>(piece, header.segments);
  const auto slots = Take<SlotCount>(piece, header.slots);
  const auto entries = Take<ColdIndex::Entry>(piece, header.entries);
  const auto marks = Take<uint8_t>(piece, header.entries);
  auto check = [](bool fits) { Require(fits, "a snapshot of cold rows does not fit its table"); };
  check(piece.empty() && header.all_entries <= UINT32_MAX);

  cold.passes_.insert(cold.passes_.end(), passes.begin(), passes.end());
  cold.totals_.show += header.show, cold.totals_.click += header.click;
  for (const auto& [slot, rows] : slots) cold.totals_.rows_by_slot[slot] = rows;
  for (const SegmentFacts& facts : segments) {
    check(facts.number < 0xFFFF && facts.rows <= kMostRowsInSegment && facts.is_full <= 1 &&
          (facts.stamp_bytes == 0 || facts.stamp_bytes == cold.layout_.stamp_bytes));
    const auto segment =
        std::make_shared<Segment>(facts, cold.tier_.FileNamed(facts.file_id), cold.layout_);
    pins.Add(segment);
    segment->file->Claim(facts.offset, segment->bytes());
    cold.Install(segment);
    cold.dead_bytes_ += segment->bytes();
  }
  cold.index_.Reserve(std::max<size_t>(header.all_entries, cold.size() + entries.size()));
  size_t live_bytes = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    const size_t number = entries[i] >> 16 & 0xFFFF;
    Segment* segment = number < cold.segments_.size() ? cold.segments_[number].get() : nullptr;
    check(segment && (entries[i] & 0xFFFF) < segment->rows);
    cold.index_.Insert(entries[i], marks[i]);
    ++segment->live_rows, live_bytes += segment->stride, cold.full_rows_ += segment->is_full;
  }
  cold.dead_bytes_ -= live_bytes;
}

}  // namespace tf_ps
