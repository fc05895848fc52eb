#ifndef CC_TABLE_SHARD_H_
#define CC_TABLE_SHARD_H_

#include <mutex>
#include <string_view>
#include <vector>

#include "cc/base/simd.h"
#include "cc/table/key_index.h"
#include "cc/table/row_arena.h"

namespace tf_ps {

// A key of a request, and its place there.
struct Probe {
  uint64_t key;
  size_t position;
};

// The rows of one 64th of a table's keys. Callers hold `mutex` around every use.
class alignas(64) Shard {
 public:
  static constexpr size_t kIndexBytesPerRow = 10;  // on average

  Shard(PagePool& pool, const RowLayout& layout, size_t number, uint64_t salt);

  size_t size() const { return short_.size() + full_.size(); }
  size_t full_rows() const { return full_.size(); }
  size_t bytes() const { return short_.bytes() + full_.bytes(); }

  size_t BytesOf(const Row& row) const {
    return (row.stage == Stage::kFull ? full_ : short_).row_bytes();
  }
  size_t stamp_bytes() const { return full_.stamp_bytes(); }  // of each row

  // About the memory that it takes to add these. A known key that earns its vector is a full row.
  size_t BytesToAdd(size_t keys, size_t short_rows, size_t full_rows) const;

  Row* Find(uint64_t hash, uint64_t key) const {
    const uint32_t* entry = Entry(hash, key);
    return entry ? Get(*entry) : nullptr;
  }

  // Calls `visit(probe, hash, row or null)` for each probe in turn, having fetched the first
  // `bytes` of the row into the cache. `soon(probe)` can fetch more. `visit` may add and resize
  // rows.
  //
  // Three stages run a few keys apart, so that each finds what the one before it fetched.
  template <class Soon, class Visit>
  void Walk(const Probe* probes, size_t count, size_t bytes, Soon soon, Visit visit) const {
    constexpr size_t kLead = 8, kRing = 4 * kLead;
    uint64_t hashes[kRing];
    Row* guesses[kRing];
    size_t sizes[kRing];
    // A prefetch holds the processor up until its address is translated, which in a large table is
    // most of a lookup's cost. Issued back to back, several are translated at once.
    auto fetch_together = [&](size_t first, auto address_of) {
      const void* addresses[kLead];
      for (size_t j = 0; j < kLead; ++j) {
        addresses[j] = first + j < count ? address_of(first + j) : this;
      }
      for (const void* address : addresses) PrefetchLine(address);
    };
    auto bucket_of = [&](size_t i) {
      return index_.BucketOf(hashes[i % kRing] = Mix(probes[i].key));
    };
    auto row_of = [&](size_t i) -> const void* {
      const uint32_t* ref = index_.Guess(hashes[i % kRing]);
      guesses[i % kRing] = ref ? Get(*ref) : nullptr;
      if (!ref) return this;
      sizes[i % kRing] = stamp_bytes() + (*ref & kFullBit ? bytes : short_bytes_);
      return full_.StartOf(*guesses[i % kRing]);
    };
    auto fetch_rest = [&](size_t i) {
      if (guesses[i % kRing]) PrefetchBytes(full_.StartOf(*guesses[i % kRing]), sizes[i % kRing]);
      soon(probes[i]);
    };
    fetch_together(0, bucket_of);
    fetch_together(kLead, bucket_of);
    fetch_together(0, row_of);
    for (size_t i = 0; i < std::min(count, kLead); ++i) fetch_rest(i);
    for (size_t i = 0; i < count; ++i) {
      if (i % kLead == 0) {
        fetch_together(i + 2 * kLead, bucket_of);
        fetch_together(i + kLead, row_of);
      }
      if (i + kLead < count) fetch_rest(i + kLead);
      Row* row = guesses[i % kRing];
      const bool right = row && row->key == probes[i].key && row->stage != Stage::kFree;
      visit(probes[i], hashes[i % kRing], right ? row : Find(hashes[i % kRing], probes[i].key));
    }
  }

  // A new row of stage kCounted, with room for a vector if `full`. The key must be absent.
  Row* Add(uint64_t hash, uint64_t key, bool full) {
    if (index_.full()) RebuildIndex(size() * 5 / 2 + 1);
    const uint32_t ref = Allocate(full);
    index_.Insert(hash, ref);
    *Get(ref) = Row{key, 0, 0, 0, -1, 0, Stage::kCounted, 0};
    if (stamp_bytes()) std::memset(full_.StartOf(*Get(ref)), 0, stamp_bytes());
    return Get(ref);
  }

  // Moves a row into or out of room for a vector, and returns its new place.
  Row* Resize(uint64_t hash, uint64_t key, bool full);

  bool Erase(uint64_t key);

  // Gives the room of erased rows back, if that is most of it.
  void Trim();

  // Gives each row, present and future, room for its stamps, unless it has that.
  void AddStamps(size_t stamp_bytes);

  // Takes in packed rows, and their stamps if the shard has stamps. The shard must be empty.
  void Fill(std::string_view short_rows, std::string_view full_rows, std::string_view stamps);

  // Short rows first.
  template <class Visit>
  void ForEach(Visit visit) const {
    for (const RowArena* arena : {&short_, &full_}) {
      arena->ForEach([&](Row& row, uint32_t) { visit(row); });
    }
  }

  // The rows whose position is in [first, last]. Ranges that tile give each key once, whatever
  // happens to the shard between the calls.
  std::vector<Row*> RowsBetween(uint32_t first, uint32_t last) const;

  // Evicts the rows that `keep(row)` refuses, and returns their number.
  template <class Keep>
  size_t Sweep(Keep keep) {
    const size_t before = size();
    for (RowArena* arena : {&short_, &full_}) {
      arena->Compact([&](Row& row) {
        const bool kept = keep(row);
        if (!kept) NoteDeletion(row);
        return kept;
      });
    }
    Reindex();
    return before - size();
  }

  mutable std::mutex mutex;
  std::pmr::vector<uint64_t> deletions;  // of keys that serving still has
  size_t deletions_in_export = 0;        // how many of them, from the front
  uint64_t evicted_for_memory = 0;
  uint64_t snapshot_position = 0;  // of the last change that its snapshot held, if it came from one

 private:
  static constexpr uint32_t kFullBit = 1u << 31;

  Row* Get(uint32_t ref) const { return (ref & kFullBit ? full_ : short_).Get(ref & ~kFullBit); }
  uint32_t Allocate(bool full) { return full ? full_.Allocate() | kFullBit : short_.Allocate(); }
  void Free(uint32_t ref) { (ref & kFullBit ? full_ : short_).Free(ref & ~kFullBit); }
  uint32_t* Entry(uint64_t hash, uint64_t key) const {
    return index_.Find(hash, [&](uint32_t ref) { return Get(ref)->key == key; });
  }
  void NoteDeletion(const Row& row) {
    if (row.marks & (kPublished | kExported)) deletions.push_back(uint64_t{row.key});
  }
  // Never larger than it is: with the rows moved, a failed allocation could not be undone.
  void Reindex() {
    RebuildIndex(std::min(2 * size(), index_.bucket_count() * KeyIndex::kEntriesPerBucket));
  }
  __attribute__((noinline)) void RebuildIndex(size_t capacity);

  KeyIndex index_;
  RowArena short_, full_;
  size_t short_bytes_, number_;
};

}  // namespace tf_ps

#endif  // CC_TABLE_SHARD_H_
