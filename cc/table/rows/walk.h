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

// Calls `visit(probe, hash, row or null)` for each probe, having fetched the first `bytes` of the
// row into the cache. `soon(probe)` can fetch more. `visit` may add and resize rows. The probes of
// one key keep their order, and others may not.
//
// Three stages run a block of keys apart, so that each finds what the one before it fetched.
template <class Soon, class Visit>
void Walk(const Run run, size_t bytes, Soon soon, Visit visit) {
  constexpr size_t kBlock = 16;
  struct Block {
    const Probe* probes;
    size_t count, known;
    uint64_t hashes[kBlock];
    // Whether a key is new cannot be predicted, so they are sorted by it without a branch.
    uint8_t likely_known[kBlock], likely_new[kBlock];
    Row* guesses[kBlock];  // for `likely_known`
  } blocks[3];

  auto fetch_buckets = [&](Block& block, size_t first) {
    block.probes = run.probes + std::min(first, run.count);
    block.count = std::min<size_t>(kBlock, run.end() - block.probes);
    // A prefetch holds the processor up until its address is translated, which in a large table is
    // most of a lookup's cost. Issued back to back, several are translated at once.
    const void* buckets[kBlock];
    for (size_t i = 0; i < block.count; ++i) {
      const Probe& probe = block.probes[i];
      buckets[i] = run.ShardOf(probe).BucketOf(block.hashes[i] = Mix(probe.key));
    }
    for (size_t i = 0; i < block.count; ++i) PrefetchLine(buckets[i]);
  };
  auto fetch_rows = [&](Block& block) {
    uint32_t refs[kBlock];
    size_t known = 0;
    for (size_t i = 0; i < block.count; ++i) {
      const bool matches = run.ShardOf(block.probes[i]).Guess(block.hashes[i], refs[known]);
      block.likely_known[known] = block.likely_new[i - known] = i;
      known += matches;
    }
    block.known = known;
    Shard::Extent extents[kBlock];
    for (size_t i = 0; i < known; ++i) {
      extents[i] = run.ShardOf(block.probes[block.likely_known[i]]).ExtentOf(refs[i], bytes);
      block.guesses[i] = extents[i].row;
    }
    for (size_t i = 0; i < known; ++i) PrefetchLine(extents[i].start);
    for (size_t i = 0; i < known; ++i) PrefetchBytes(extents[i].start, extents[i].bytes);
    for (size_t i = 0; i < block.count; ++i) soon(block.probes[i]);
  };
  auto visit_all = [&](const Block& block) {
    for (size_t j = 0; j < block.count; ++j) {
      const bool is_guessed = j < block.known;
      const size_t i = is_guessed ? block.likely_known[j] : block.likely_new[j - block.known];
      const Probe& probe = block.probes[i];
      Row* row = is_guessed ? block.guesses[j] : nullptr;
      const bool right = row && row->key == probe.key && row->stage != Stage::kFree;
      visit(probe, block.hashes[i],
            right ? row : run.ShardOf(probe).Find(block.hashes[i], probe.key));
    }
  };

  Block *visited = &blocks[0], *guessed = &blocks[1], *hashed = &blocks[2];
  fetch_buckets(*visited, 0);
  fetch_buckets(*guessed, kBlock);
  fetch_rows(*visited);
  for (size_t first = 0; first < run.count; first += kBlock) {
    fetch_buckets(*hashed, first + 2 * kBlock);
    fetch_rows(*guessed);
    visit_all(*visited);
    visited = std::exchange(guessed, std::exchange(hashed, visited));
  }
}

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_WALK_H_
