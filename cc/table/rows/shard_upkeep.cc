// A shard's work that goes over all of its rows, and so is done in pieces.

#include <cmath>
#include <thread>

#include "cc/table/rows/shard.h"

namespace tf_ps {
namespace {

constexpr uint32_t kPastAllRows = ~0u;
constexpr size_t kPrefetchDistance = 16;
constexpr size_t kRowsWorthAPage = 1024;  // of work, to allocate or free one
// A smaller index is rebuilt at once, in the pages that it has.
constexpr size_t kPiecesIndexedAtOnce = 16;

}  // namespace

std::atomic<size_t> Shard::rows_in_piece{8192};

void Shard::LetOthersIn() const {
  for (const uint32_t turn = turns_; waiting_ > 0 && turns_ == turn;) std::this_thread::yield();
}

bool Shard::IsSweeping(const uint64_t& tally) const {
  return std::any_of(sweeps_.begin(), sweeps_.end(),
                     [&](const Sweep& sweep) { return sweep.tally == &tally; });
}

void Shard::Settle(uint64_t key) {
  if (sweeps_.empty()) return;
  if (const uint32_t* entry = Entry(Mix(key), key)) SettlePlace(*entry);
}

bool Shard::SettlePlace(uint32_t ref) {
  if (sweeps_.empty()) return true;
  const KeepSubnormals on_any_thread;
  for (Sweep& sweep : sweeps_) {
    sweep.GiveTurn(*Get(ref), ref);
    EvictDoomed(sweep);
    if (Get(ref)->stage == Stage::kFree) return false;
  }
  return true;
}

void Shard::EvictDoomed(Sweep& sweep) {
  for (std::vector<uint32_t>& doomed = sweep.doomed; !doomed.empty(); doomed.pop_back()) {
    const uint32_t soon = doomed[doomed.size() - std::min(kPrefetchDistance, doomed.size())];
    PrefetchLine(index_.BucketOf(Mix(Get(soon)->key)));
    const uint64_t hash = Mix(Get(doomed.back())->key);
    Delete(hash, index_.EntryOf(hash, doomed.back()));
    ++*sweep.tally;
  }
}

bool Shard::AdvanceSweep(size_t places) {
  if (sweeps_.empty()) return false;
  const KeepSubnormals on_any_thread;
  Sweep& sweep = sweeps_.front();
  for (size_t passed = 0; passed < places && !sweep.done();) passed += sweep.PassPage();
  EvictDoomed(sweep);
  if (!sweep.done()) return true;
  if (sweep.tally != nullptr) BeginCompaction();
  sweeps_.erase(sweeps_.begin());
  return true;
}

void Shard::FinishSweeps() {
  while (AdvanceSweep(rows_in_piece)) continue;
  if (cold()) cold()->FinishEviction();
}

void Shard::Trim(double share) {
  if (is_compacting() || short_.spare() + full_.spare() <= share * size()) return;
  BeginCompaction();
  if (size() <= rows_in_piece) FinishUpkeep();
}

// Not amid a sweep or a rebuild of the index, for which rows must stay where they are.
bool Shard::AdvanceCompaction(size_t places) {
  if (!is_compacting()) return false;
  struct Move {
    uint64_t hash;
    uint32_t from, to;
  };
  std::vector<Move> moves;
  const uint32_t bit = short_.is_compacting() ? 0 : kFullBit;
  moves.reserve(std::min(places, size()));
  auto preserve = [&](uint32_t place) { PreservePlace(place | bit); };
  auto moved = [&](const Row& row, uint32_t from, uint32_t to) {
    moves.push_back({Mix(row.key), from | bit, to | bit});
  };
  auto relink = [&] {
    for (size_t i = 0; i < moves.size(); ++i) {
      PrefetchLine(index_.BucketOf(moves[std::min(i + kPrefetchDistance, moves.size() - 1)].hash));
      *index_.EntryOf(moves[i].hash, moves[i].from) = moves[i].to;
    }
  };
  try {
    (bit ? full_ : short_).Compact(places, preserve, moved);
  } catch (const std::bad_alloc&) {
    relink();
    throw;
  }
  relink();
  const bool is_as_new =
      index_.inserted() == size() && index_.bucket_count() == BucketsFor(CapacityToKeep());
  if (!is_compacting() && !is_as_new) BeginRebuild(CapacityToKeep());
  return true;
}

// The largest size of this shard's series that `capacity` rows would fill.
//
// Sizes double, and each shard's series starts a 64th of an octave above the last one's. Shards
// fill at the same pace, so with one series they would all grow in the same step; this way they
// take turns, and the table's bytes per key stay level.
size_t Shard::BucketsFor(size_t capacity) const {
  if (capacity == 0) return 0;
  double buckets = std::exp2(static_cast<double>(number_) / kShards);
  auto room = [&] { return static_cast<size_t>(buckets) * KeyIndex::kEntriesPerBucket; };
  auto next_room = [&] { return static_cast<size_t>(2 * buckets) * KeyIndex::kEntriesPerBucket; };
  while (next_room() <= capacity || room() < size() + (capacity > size())) buckets *= 2;
  return static_cast<size_t>(buckets);
}

uint32_t Shard::IndexRows(KeyIndex& index, uint32_t first, size_t places) const {
  std::pair<uint64_t, uint32_t> waiting[kPrefetchDistance];
  size_t count = 0;
  auto insert = [&](size_t i) {
    index.Insert(waiting[i % kPrefetchDistance].first, waiting[i % kPrefetchDistance].second);
  };
  // Returns whether it has passed all rows of the arena.
  auto go_over = [&](const RowArena& arena, uint32_t bit) {
    const uint32_t next = arena.ForEachFrom(first & ~bit, places, [&](Row& row, uint32_t place) {
      if (count >= kPrefetchDistance) insert(count);
      waiting[count++ % kPrefetchDistance] = {Mix(row.key), place | bit};
      PrefetchLine(index.BucketOf(Mix(row.key)));
    });
    first = next | bit;
    return next >= arena.end();
  };
  if (first < kFullBit && go_over(short_, 0)) first = kFullBit;
  if (first >= kFullBit && go_over(full_, kFullBit)) first = kPastAllRows;
  for (size_t i = count - std::min(count, kPrefetchDistance); i < count; ++i) insert(i);
  return first;
}

void Shard::RebuildIndex(size_t capacity) {
  rebuild_.reset();
  index_.Reset(BucketsFor(capacity));
  IndexRows(index_, 0, ~size_t{0});
}

void Shard::BeginRebuild(size_t capacity) {
  if (size() <= kPiecesIndexedAtOnce * rows_in_piece) return RebuildIndex(capacity);
  rebuild_ = std::make_unique<IndexRebuild>(index_, BucketsFor(capacity));
}

void Shard::MakeRoomInIndex() {
  const size_t capacity = size() * 5 / 2 + 1;
  const bool is_building = rebuild_ && rebuild_->phase != IndexRebuild::Phase::kFreeing;
  // Only a request with very many new keys outruns a rebuild.
  if (!KeyIndex::CanHold(size() + 1, index_.bucket_count()) ||
      (is_building && !KeyIndex::CanHold(size() + 1, rebuild_->bucket_count))) {
    RebuildIndex(capacity);
  } else if (index_.full() && !rebuild_) {
    BeginRebuild(capacity);
  }
}

bool Shard::AdvanceRebuild(size_t places) {
  using Phase = IndexRebuild::Phase;
  if (!rebuild_) return false;
  IndexRebuild& rebuild = *rebuild_;
  if (rebuild.phase == Phase::kIndexing) {
    rebuild.next = IndexRows(rebuild.index, rebuild.next, places);
    if (rebuild.next != kPastAllRows) return true;
    std::swap(index_, rebuild.index);
    rebuild.phase = Phase::kFreeing;
    return true;
  }
  size_t pages = places / kRowsWorthAPage + 1;
  if (rebuild.phase == Phase::kFreeing) {
    while (pages > 0 && rebuild.index.RemovePage()) --pages;
    if (pages > 0) rebuild_.reset();
    return true;
  }
  try {
    while (pages > 0 && rebuild.index.AddPage(rebuild.bucket_count)) --pages;
    if (pages > 0) rebuild.phase = Phase::kIndexing;
  } catch (const Error&) {
    rebuild_.reset();  // Memory has run out. Pulls and shrinks go on, and a new key reports it.
  }
  return true;
}

bool Shard::AdvanceUpkeep(size_t places) {
  return AdvanceRebuild(places) || AdvanceSweep(places) || AdvanceCompaction(places) ||
         (cold() && cold()->AdvanceEviction(places));
}

void Shard::FinishUpkeep() {
  while (AdvanceUpkeep(rows_in_piece)) continue;
}

}  // namespace tf_ps
