#include "cc/client/prefetch.h"

#include <algorithm>

namespace tf_ps {

void PrefetchCache::Add(std::shared_ptr<PrefetchedBatch> batch, size_t capacity) {
  std::lock_guard lock(mutex_);
  batches_.push_back(std::move(batch));
  while (batches_.size() > capacity) batches_.pop_front();
}

void PrefetchCache::DropStale(uint64_t step) {
  auto stale = [&](const auto& batch) { return step > batch->last_step; };
  batches_.erase(std::remove_if(batches_.begin(), batches_.end(), stale), batches_.end());
}

std::shared_ptr<PrefetchedBatch> PrefetchCache::TakeExact(const uint64_t* ids, size_t count,
                                                          bool with_counts, uint64_t step) {
  std::lock_guard lock(mutex_);
  DropStale(step);
  const auto found = std::find_if(batches_.begin(), batches_.end(), [&](const auto& batch) {
    return batch->with_counts == with_counts &&
           std::equal(ids, ids + count, batch->ids.begin(), batch->ids.end());
  });
  if (found == batches_.end()) return nullptr;
  std::shared_ptr<PrefetchedBatch> batch = std::move(*found);
  batches_.erase(found);
  return batch;
}

std::shared_ptr<PrefetchedBatch> PrefetchCache::FindCovering(const uint64_t* keys, size_t count,
                                                             bool with_counts, uint64_t step,
                                                             Buffer<int32_t>& numbers) {
  std::lock_guard lock(mutex_);
  DropStale(step);
  for (auto batch = batches_.rbegin(); batch != batches_.rend(); ++batch) {
    if (with_counts && !(*batch)->with_counts) continue;
    numbers.resize(count);
    size_t i = 0;
    while (i < count && (numbers[i] = (*batch)->keys.Find(keys[i])) != kPadding) ++i;
    if (i == count) return *batch;
  }
  return nullptr;
}

void PrefetchCache::Clear() {
  std::lock_guard lock(mutex_);
  batches_.clear();
}

}  // namespace tf_ps
