#ifndef CC_TABLE_ROWS_WALK_H_
#define CC_TABLE_ROWS_WALK_H_

#include "cc/table/rows/shard.h"

namespace tf_ps {

// A key of a request, and its place there.
struct Probe {
  uint64_t key;
  uint32_t position;
  uint32_t shard;
};

// Keys whose shards are locked, in the order of those shards.
struct Run {
  Shard* shards;  // all of the table's
  const Probe* probes;
  size_t count;

  const Probe* begin() const { return probes; }
  const Probe* end() const { return probes + count; }
  Shard& ShardOf(const Probe& probe) const { return shards[probe.shard]; }
};

// Calls `visit(probe, hash, row or null)` for each probe in turn, having fetched the first `bytes`
// of the row into the cache. `soon(probe)` can fetch more. `visit` may add and resize rows.
//
// Three stages run a few keys apart, so that each finds what the one before it fetched.
template <class Soon, class Visit>
void Walk(const Run run, size_t bytes, Soon soon, Visit visit) {
  constexpr size_t kPrefetchDistance = 8, kRing = 4 * kPrefetchDistance;
  const Probe* const probes = run.probes;
  uint64_t hashes[kRing];
  Shard::Guess guesses[kRing];
  // A prefetch holds the processor up until its address is translated, which in a large table is
  // most of a lookup's cost. Issued back to back, several are translated at once.
  auto fetch_together = [&](size_t first, auto address_of) {
    const void* addresses[kPrefetchDistance];
    for (size_t j = 0; j < kPrefetchDistance; ++j) {
      addresses[j] = first + j < run.count ? address_of(first + j) : probes;
    }
    for (const void* address : addresses) PrefetchLine(address);
  };
  auto bucket_of = [&](size_t i) {
    return run.ShardOf(probes[i]).BucketOf(hashes[i % kRing] = Mix(probes[i].key));
  };
  auto row_of = [&](size_t i) -> const void* {
    const Shard::Guess& guess = guesses[i % kRing] =
        run.ShardOf(probes[i]).GuessRow(hashes[i % kRing], bytes);
    return guess.row ? guess.start : static_cast<const void*>(probes);
  };
  auto fetch_rest = [&](size_t i) {
    if (const Shard::Guess& guess = guesses[i % kRing]; guess.row) {
      PrefetchBytes(guess.start, guess.bytes);
    }
    soon(probes[i]);
  };
  fetch_together(0, bucket_of);
  fetch_together(kPrefetchDistance, bucket_of);
  fetch_together(0, row_of);
  for (size_t i = 0; i < std::min(run.count, kPrefetchDistance); ++i) fetch_rest(i);
  for (size_t i = 0; i < run.count; ++i) {
    if (i % kPrefetchDistance == 0) {
      fetch_together(i + 2 * kPrefetchDistance, bucket_of);
      fetch_together(i + kPrefetchDistance, row_of);
    }
    if (i + kPrefetchDistance < run.count) fetch_rest(i + kPrefetchDistance);
    const Probe& probe = probes[i];
    const uint64_t hash = hashes[i % kRing];
    Row* row = guesses[i % kRing].row;
    const bool right = row && row->key == probe.key && row->stage != Stage::kFree;
    visit(probe, hash, right ? row : run.ShardOf(probe).Find(hash, probe.key));
  }
}

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_WALK_H_
