#include "cc/table/tiering/cold_rows.h"

#include <random>

#include "cc/base/error.h"
#include "cc/table/rows/key_index.h"
#include "cc/table/tiering/cold_snapshot.h"

namespace tf_ps {
namespace {

constexpr size_t kMostSegments = 0xFFFF, kPrefetchDistance = 8;

uint64_t NewSerial() {
  static std::atomic<uint64_t> next = uint64_t{std::random_device()()} << 32;
  return Mix(next++);
}

}  // namespace

void CatchUp(Row& row, bool has_counts, const Segment& segment, const std::vector<Pass>& passes,
             uint8_t marks) {
  for (size_t i = segment.passes; i < passes.size(); ++i) passes[i].ApplyTo(row, has_counts);
  if (has_counts && marks & ColdRows::kScoreSpent) CountsIn(row).delta_score = 0;
  row.marks = marks & ~kUses;
}

uint32_t ColdRows::PositionOf(uint64_t key) const { return KeyIndex::PositionOf(Mix(key), salt_); }

void ColdRows::Find(uint32_t first, uint32_t last, std::vector<ColdRef>& refs) {
  index_.ForEach(first, last, [&](ColdIndex::Entry entry, uint8_t) {
    const SegmentPtr& segment = segments_[entry >> 16 & 0xFFFF];
    const uint32_t place = entry & 0xFFFF;
    if (!segment->verdict.Takes(place)) refs.push_back({segment, uint32_t(entry >> 32), place});
  });
}

uint8_t* ColdRows::MarksOf(const ColdRef& ref) {
  return segments_[ref.segment->number] == ref.segment ? index_.MarksOf(EntryOf(ref)) : nullptr;
}

Row* ColdRows::Current(ColdBatch& batch, size_t i) {
  if (i + kPrefetchDistance < batch.size())
    index_.Prefetch(batch.refs[i + kPrefetchDistance].position);
  const uint8_t* marks = MarksOf(batch.refs[i]);
  if (!marks || batch.refs[i].segment->verdict.Takes(batch.refs[i].place)) return nullptr;
  Row* row = batch.row(i);
  if (!row) batch.FailForDamage(i);
  CatchUp(*row, layout_.has_counts(), *batch.refs[i].segment, passes_, *marks);
  return row;
}

void ColdRows::Erase(const ColdRef& ref) {
  const uint8_t* marks = MarksOf(ref);
  if (snapshot_) snapshot_->Preserve(EntryOf(ref), *marks);
  index_.Erase(marks);
  Segment& segment = *ref.segment;
  full_rows_ -= segment.is_full;
  dead_bytes_.store(dead_bytes_ + segment.stride, std::memory_order_relaxed);  // under the lock
  if (--segment.live_rows > 0) return;
  dead_bytes_ -= segment.bytes();
  --segment_count_;
  segments_[segment.number] = nullptr;
}

void ColdRows::Subtract(double show, double click, int32_t slot) {
  totals_.show -= show, totals_.click -= click;
  if (--totals_.rows_by_slot[slot] == 0) totals_.rows_by_slot.erase(slot);
  if (totals_.rows_by_slot.empty()) totals_ = {};  // without what rounding has left
}

void ColdRows::Remove(const ColdRef& ref, const Row& row) {
  Erase(ref);
  const Counts counts = CountsOf(row, layout_.has_counts());
  Subtract(counts.show, counts.click, row.slot);
}

void ColdRows::Visit(std::vector<ColdRef> refs, const std::function<void(Row&)>& visit) {
  ColdBatch batch(std::move(refs), layout_, tier_.reads);
  for (size_t i = 0; i < batch.size(); ++i) {
    Row& row = *Current(batch, i);
    const uint8_t before = row.marks;
    visit(row);
    if (row.marks != before) *MarksOf(batch.refs[i]) ^= row.marks ^ before;
  }
}

void ColdRows::ForEachReadable(const std::function<void(const Row&)>& visit) {
  for (const SegmentPtr& segment : segments()) {
    ColdBatch batch = ReadWhole(segment);
    for (size_t i = 0; i < batch.size(); ++i) {
      if (const Row* row = batch.row(i) ? Current(batch, i) : nullptr) visit(*row);
    }
  }
}

ColdBatch ColdRows::ReadWhole(const SegmentPtr& segment) const {
  std::vector<ColdRef> refs;
  refs.reserve(segment->rows);
  for (uint32_t place = 0; place < segment->rows; ++place) refs.push_back({segment, 0, place});
  ColdBatch batch(std::move(refs), layout_, tier_.reads);
  for (size_t i = 0; i < batch.size(); ++i) {
    if (const Row* row = batch.row(i)) batch.refs[i].position = PositionOf(row->key);
  }
  return batch;
}

SegmentPtr ColdRows::WriteSegment(std::vector<Row*>& rows, size_t stamp_bytes) {
  std::vector<std::pair<uint32_t, Row*>> sorted;
  sorted.reserve(rows.size());
  for (Row* row : rows) sorted.emplace_back(PositionOf(row->key), row);
  std::sort(sorted.begin(), sorted.end());
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = sorted[i].second;

  SegmentFacts facts{};
  facts.number = std::find(segments_.begin(), segments_.end(), nullptr) - segments_.begin();
  if (facts.number == kMostSegments) {
    Fail(Code::kFailedPrecondition, "a table has too many rows on disk; use more servers");
  }
  facts.serial = NewSerial(), facts.passes = passes_.size();
  facts.is_full = rows[0]->stage == Stage::kFull, facts.stamp_bytes = stamp_bytes;
  const SegmentPtr segment = Segment::Write(facts, tier_.FileToWrite(), layout_, rows);
  tier_.written_bytes += segment->bytes();
  return segment;
}

void ColdRows::Install(const SegmentPtr& segment) {
  segments_.resize(std::max<size_t>(segments_.size(), segment->number + 1));
  segments_[segment->number] = segment;
  ++segment_count_;
}

void ColdRows::Index(const SegmentPtr& segment, const std::vector<Row*>& rows) {
  Install(segment);
  for (uint32_t place = 0; place < rows.size(); ++place) {
    if (place + kPrefetchDistance < rows.size())
      index_.Prefetch(PositionOf(rows[place + kPrefetchDistance]->key));
    const uint32_t location = segment->number << 16 | place;
    index_.Insert(ColdIndex::EntryOf(PositionOf(rows[place]->key), location),
                  rows[place]->marks & ~kUses);
  }
  segment->live_rows = rows.size();
  full_rows_ += segment->is_full * rows.size();
}

void ColdRows::Add(std::vector<Row*> rows, size_t stamp_bytes) {
  index_.Reserve(size() + rows.size());
  Index(WriteSegment(rows, stamp_bytes), rows);
  for (const Row* row : rows) {
    const Counts counts = CountsOf(*row, layout_.has_counts());
    totals_.show += counts.show, totals_.click += counts.click;
    ++totals_.rows_by_slot[int32_t{row->slot}];
  }
}

void ColdRows::Merge(std::vector<ColdBatch>& segments, size_t stamp_bytes) {
  std::vector<Row*> rows;
  std::vector<const ColdRef*> refs;
  for (ColdBatch& batch : segments) {
    Evict(batch.refs[0].segment, kMostRowsInSegment);
    // In a recovery, segments can have their stamps before the shard does.
    stamp_bytes = std::max<size_t>(stamp_bytes, batch.refs[0].segment->stamp_bytes);
    for (size_t i = 0; i < batch.size(); ++i) {
      Row* row = batch.row(i) ? Current(batch, i) : nullptr;
      if (row) rows.push_back(row), refs.push_back(&batch.refs[i]);
    }
  }
  const SegmentPtr merged = rows.empty() ? nullptr : WriteSegment(rows, stamp_bytes);
  for (size_t i = 0; i < refs.size(); ++i) {
    if (i + kPrefetchDistance < refs.size()) index_.Prefetch(refs[i + kPrefetchDistance]->position);
    Erase(*refs[i]);
  }
  if (merged) Index(merged, rows);
  for (const ColdBatch& batch : segments) {
    Segment& segment = *batch.refs[0].segment;
    segment.is_damaged = segment.live_rows > 0;
  }
  index_.Trim();
}

void ColdRows::AddPass(Pass pass) {
  FinishEviction();
  passes_.push_back(pass);
  totals_.show *= pass.decay, totals_.click *= pass.decay;
}

std::vector<SegmentPtr> ColdRows::segments() const {
  std::vector<SegmentPtr> present;
  std::copy_if(segments_.begin(), segments_.end(), std::back_inserter(present),
               [](const SegmentPtr& segment) { return segment != nullptr; });
  return present;
}

Verdict ColdRows::Judge(const SegmentPtr& segment, const std::vector<Pass>& passes,
                        const Keep& keep, std::vector<uint32_t>& damaged) const {
  Verdict verdict{{}, std::vector<bool>(segment->rows)};
  ColdBatch batch = ReadWhole(segment);
  for (uint32_t place = 0; place < batch.size(); ++place) {
    Row* row = batch.row(place);
    if (!row) {
      damaged.push_back(place);
      continue;
    }
    CatchUp(*row, layout_.has_counts(), *segment, passes, 0);
    if (keep(*row)) continue;
    const Counts counts = CountsOf(*row, layout_.has_counts());
    verdict.rows.push_back({row->key, counts.show, counts.click, row->slot, place});
    verdict.by_place[place] = true;
  }
  return verdict;
}

void ColdRows::CheckDead(const SegmentPtr& segment, const std::vector<uint32_t>& places) {
  Evict(segment, kMostRowsInSegment);
  if (places.empty() || segments_[segment->number] != segment) return;
  std::vector<ColdRef> live;
  index_.ForEach(0, ~0u, [&](ColdIndex::Entry entry, uint8_t) {
    const uint32_t place = entry & 0xFFFF;
    if ((entry >> 16 & 0xFFFF) != segment->number) return;
    if (!std::binary_search(places.begin(), places.end(), place)) return;
    live.push_back({segment, uint32_t(entry >> 32), place});
  });
  Visit(std::move(live), [](Row&) {});
}

void ColdRows::BeginEviction(const Keep& keep, Verdicts verdicts, OnEviction on_eviction) {
  FinishEviction();
  on_eviction_ = std::move(on_eviction);
  for (const SegmentPtr& segment : segments()) {
    auto [verdict, is_new] = verdicts.try_emplace(segment->serial);
    std::vector<uint32_t> damaged;
    if (is_new) verdict->second = Judge(segment, passes_, keep, damaged);
    if (verdict->second.rows.empty()) continue;
    evicting_.push_back(segment);
    segment->verdict = std::move(verdict->second);
  }
}

size_t ColdRows::Evict(const SegmentPtr& segment, size_t rows) {
  std::vector<Verdict::Doomed>& doomed = segment->verdict.rows;
  rows = std::min(rows, doomed.size());
  for (size_t i = 0; i < rows; ++i, doomed.pop_back()) {
    if (doomed.size() > kPrefetchDistance) {
      index_.Prefetch(PositionOf(doomed[doomed.size() - 1 - kPrefetchDistance].key));
    }
    const Verdict::Doomed& row = doomed.back();
    const ColdRef ref{segment, PositionOf(row.key), row.place};
    const uint8_t* marks = MarksOf(ref);
    if (!marks) continue;  // it had left before the eviction began
    on_eviction_(row.key, *marks);
    Erase(ref);
    Subtract(row.show, row.click, row.slot);
  }
  if (doomed.empty()) segment->verdict = {};
  return rows;
}

bool ColdRows::AdvanceEviction(size_t rows) {
  if (!is_evicting()) return false;
  while (rows > 0 && is_evicting()) {
    rows -= Evict(evicting_.back(), rows);
    if (evicting_.back()->verdict.rows.empty()) evicting_.pop_back();
  }
  if (!is_evicting()) index_.Trim();
  return true;
}

}  // namespace tf_ps
