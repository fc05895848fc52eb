#include "cc/table/tiering/residency.h"

#include "cc/table/tiering/spilling.h"

namespace tf_ps {
namespace {

// A request spills what it has added, and this much more. The rest is done in the background.
constexpr size_t kExtraSpill = 16 << 20;
// Beyond this share of dead bytes the background has fallen behind, and requests help it.
constexpr double kMostDeadShare = 0.7;
constexpr size_t kPrefetchDistance = 8;

}  // namespace

void Residency::Fetch(const void* keys, size_t count, size_t stride) {
  const bool is_use = use_ == Use::kPull || use_ == Use::kPush;
  std::mutex mutex;
  std::vector<ColdRef> refs;
  std::vector<Probe> wanted;  // for each of those
  rows_.ForRunsOf(keys, count, stride, [&](Run run) {
    std::vector<Probe> absent;
    Walk(
        run, sizeof(Row), [](const Probe&) {},
        [&](const Probe& probe, uint64_t, Row* row) {
          if (!row) return absent.push_back(probe);
          if (is_use && (row->marks & kUses) != kUses) row->marks += kOneUse;
        });
    std::vector<ColdRef> found;
    std::vector<Probe> found_for;
    for (size_t i = 0; i < absent.size(); ++i) {
      const Probe& soon = absent[std::min(i + kPrefetchDistance, absent.size() - 1)];
      if (const ColdRows* cold = run.ShardOf(soon).cold())
        cold->Prefetch(cold->PositionOf(soon.key));
      if (ColdRows* cold = run.ShardOf(absent[i]).cold()) {
        const uint32_t position = cold->PositionOf(absent[i].key);
        cold->Find(position, position, found);
        found_for.resize(found.size(), absent[i]);
      }
    }
    if (use_ == Use::kPull) rows_.tier.hits += run.count - absent.size();
    std::lock_guard lock(mutex);
    absent_.insert(absent_.end(), absent.begin(), absent.end());
    std::move(found.begin(), found.end(), std::back_inserter(refs));
    wanted.insert(wanted.end(), found_for.begin(), found_for.end());
  });
  if (use_ == Use::kPull) rows_.tier.misses += refs.size();
  if (absent_.empty()) return;

  const bool is_over = rows_.hot_bytes() > rows_.tier.memory_bytes();
  if (const std::string failure = is_over ? rows_.tier.failure() : ""; !failure.empty()) {
    if (use_ == Use::kPull) return void(is_complete_ = false);
    if ((use_ == Use::kPush || use_ == Use::kWrite) && !rows_.replaying) {
      Fail(Code::kFailedPrecondition, "there is no room for ", absent_.size(),
           " more rows in memory, because none can go to the disk: ", failure,
           ". Lookups go on, and so does training once there is room.");
    }
  }
  ColdBatch batch(std::move(refs), rows_.layout, rows_.tier.reads);
  Promote(batch, wanted);
}

void Residency::Promote(ColdBatch& batch, const std::vector<Probe>& wanted) {
  for (size_t i = 0; i < batch.size();) {
    const uint32_t number = wanted[i].shard;
    Shard& shard = rows_.shards[number];
    std::lock_guard lock(shard);
    for (; i < batch.size() && wanted[i].shard == number; ++i) {
      Row* row = shard.cold()->Current(batch, i);
      if (!row || row->key != wanted[i].key) continue;
      shard.Adopt(*row);
      shard.cold()->Remove(batch.refs[i], *row);
    }
  }
}

void Residency::End() {
  staying_.unlock();
  if (!is_tiered_) return;
  if (use_ == Use::kWrite || use_ == Use::kMerge) SpillKeys(rows_, absent_);
  const size_t added = absent_.size() * (rows_.layout.stamp_bytes + rows_.layout.full_bytes);
  if (is_complete_) Spill(rows_, added + kExtraSpill);
  // A merge frees at least a quarter of what it reads, so this keeps up with what has died here.
  for (size_t merges = 1 + (added >> 16); merges && Reclaim(rows_, kMostDeadShare); --merges) {
  }
}

void VisitCold(Shard& shard, const std::vector<uint64_t>& keys,
               const std::function<void(size_t, Row&)>& visit) {
  ColdRows* cold = shard.cold();
  if (!cold) return;
  std::vector<ColdRef> refs;
  std::vector<size_t> wanted;
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint32_t position = cold->PositionOf(keys[i]);
    cold->Find(position, position, refs);
    wanted.resize(refs.size(), i);
  }
  size_t next = 0;
  cold->Visit(std::move(refs), [&](Row& row) {
    if (const size_t i = wanted[next++]; row.key == keys[i]) visit(i, row);
  });
}

}  // namespace tf_ps
