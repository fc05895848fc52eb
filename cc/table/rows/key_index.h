#ifndef CC_TABLE_ROWS_KEY_INDEX_H_
#define CC_TABLE_ROWS_KEY_INDEX_H_

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "cc/base/error.h"
#include "cc/base/hash.h"
#include "cc/base/page_pool.h"
#include "cc/base/simd.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tf_ps {

// Maps a hash to row references. It holds no keys, only eight bits of each hash, so a lookup reads
// one cache line here and then checks the key in the row that it was going to read anyway.
//
// Buckets are in the order of PositionOf(hash) at any size, which lets a scan resume after growth.
class KeyIndex {
 public:
  static constexpr size_t kEntriesPerBucket = 10;  // on average, when it is full

  // A scan gives keys in the order of their positions, and in that order they would pile up at one
  // end of a smaller index. So each index has an order of its own, by its `salt`.
  KeyIndex(PagePool& pool, uint64_t salt) : pool_(&pool), multiplier_(salt | 1) {
    while ((sizeof(Bucket) << page_shift_) < pool.page_bytes()) ++page_shift_;
  }

  // One with the same order.
  KeyIndex EmptyTwin() const { return {*pool_, multiplier_}; }

  static uint32_t PositionOf(uint64_t hash, uint64_t salt) { return (hash * (salt | 1)) >> 32; }
  uint32_t PositionOf(uint64_t hash) const { return PositionOf(hash, multiplier_); }

  bool full() const { return inserted_ >= bucket_count_ * kEntriesPerBucket; }
  // A full index is slower, but still takes a tenth more.
  static bool CanHold(size_t entries, size_t bucket_count) {
    return entries <= bucket_count * (kSlots - 1);
  }

  // The keys that can be inserted until it is full.
  size_t spare() const { return full() ? 0 : bucket_count_ * kEntriesPerBucket - inserted_; }
  size_t bytes() const { return bucket_count_ * sizeof(Bucket); }

  // Empties the index. If memory runs out, it stays as it was; with no more buckets than before,
  // that cannot happen.
  void Reset(size_t bucket_count) {
    const size_t per_page = size_t{1} << page_shift_;
    const size_t page_count = std::max<size_t>((bucket_count + per_page - 1) / per_page, 1);
    try {
      Reallocate(page_count, std::min(bucket_count, per_page) * sizeof(Bucket));
    } catch (const Error&) {
      if (bucket_count > bucket_count_) throw;
    }
    for (size_t i = 0; i < page_count; ++i) {
      std::memset(pages_[i], 0, std::min(per_page, bucket_count - i * per_page) * sizeof(Bucket));
    }
    bucket_count_ = bucket_count;
    inserted_ = 0;
  }

  // Of an empty index that is to have so many buckets. Returns whether it needs more pages.
  bool AddPage(size_t bucket_count) {
    const size_t per_page = size_t{1} << page_shift_, page = bucket_count_ >> page_shift_;
    const size_t added = std::min(per_page, bucket_count - bucket_count_);
    Reallocate(page + 1, std::min(bucket_count, per_page) * sizeof(Bucket));
    std::memset(pages_[page], 0, added * sizeof(Bucket));
    return (bucket_count_ += added) < bucket_count;
  }

  // Of an index that is used no more. Returns whether pages are left.
  bool RemovePage() {
    const bool is_last = pages_.size() == 1;
    Reallocate(pages_.size() - !is_last, is_last ? 0 : first_page_bytes_);
    return !is_last;
  }

  size_t inserted() const { return inserted_; }  // with the entries that were erased since
  size_t bucket_count() const { return bucket_count_; }

  const void* BucketOf(uint64_t hash) const { return &At(Home(PositionOf(hash))); }

  void PrefetchPageList() const { PrefetchLine(pages_.data()); }

  // Whether some entry may be that of `hash`, and then the likeliest. Only good for a prefetch.
  bool Guess(uint64_t hash, uint32_t& ref) const {
    const size_t home = Home(PositionOf(hash));
    const Bucket& bucket = At(home);
    const uint32_t matches = bucket.Match(Tag(hash));
    ref = bucket.refs[__builtin_ctz(matches | 1 << (kSlots - 1))];
    if (bucket.overflow & OverflowBit(hash)) PrefetchLine(&At(After(home)));
    return matches != 0;
  }

  // The entry whose reference `is_it` accepts, or null.
  template <class IsIt>
  uint32_t* Find(uint64_t hash, IsIt is_it) const {
    size_t i = Home(PositionOf(hash));
    for (size_t probes = 0; probes < bucket_count_; ++probes, i = After(i)) {
      Bucket& bucket = At(i);
      for (uint32_t matches = bucket.Match(Tag(hash)); matches; matches &= matches - 1) {
        if (uint32_t* entry = &bucket.refs[__builtin_ctz(matches)]; is_it(*entry)) return entry;
      }
      if (!(bucket.overflow & OverflowBit(hash))) break;
    }
    return nullptr;
  }

  uint32_t* EntryOf(uint64_t hash, uint32_t ref) const {
    return Find(hash, [&](uint32_t other) { return other == ref; });
  }

  // See CanHold.
  void Insert(uint64_t hash, uint32_t ref) {
    ++inserted_;
    for (size_t i = Home(PositionOf(hash));; i = After(i)) {
      Bucket& bucket = At(i);
      if (const uint32_t vacant = bucket.Match(kVacant)) {
        bucket.tags[__builtin_ctz(vacant)] = Tag(hash);
        bucket.refs[__builtin_ctz(vacant)] = ref;
        return;
      }
      bucket.overflow |= OverflowBit(hash);
    }
  }

  // An erased entry counts towards full() and leaves its overflow bits, until a rebuild.
  void Erase(uint32_t* entry) {
    auto* bucket = reinterpret_cast<Bucket*>(reinterpret_cast<uintptr_t>(entry) & ~uintptr_t{63});
    bucket->tags[entry - bucket->refs] = kVacant;
  }

  // Calls `visit(ref)` once for every entry with a position in [first, last], and for some others.
  template <class Visit>
  void Scan(uint32_t first, uint32_t last, Visit visit) const {
    const size_t homes = Home(last) - Home(first) + 1;
    size_t i = Home(first);
    for (size_t seen = 1; seen <= bucket_count_; ++seen, i = After(i)) {
      const Bucket& bucket = At(i);
      for (size_t slot = 0; slot < kSlots; ++slot) {
        if (bucket.tags[slot] != kVacant) visit(bucket.refs[slot]);
      }
      if (seen >= homes && !bucket.overflow) break;
    }
  }

  // Eight bits of a hash, but never 0. Unlike positions, they are the same in every index.
  static uint8_t Tag(uint64_t hash) { return std::max<uint8_t>(hash >> 6, 1); }

  template <class Visit>
  void ForEachWithTag(uint8_t tag, Visit visit) const {
    for (size_t i = 0; i < bucket_count_; ++i) {
      for (uint32_t matches = At(i).Match(tag); matches; matches &= matches - 1) {
        visit(At(i).refs[__builtin_ctz(matches)]);
      }
    }
  }

 private:
  static constexpr size_t kSlots = 12;
  static constexpr uint8_t kVacant = 0;

  struct alignas(64) Bucket {
    uint8_t tags[kSlots];
    uint32_t overflow;  // a Bloom filter of the hashes that found it full and went on
    uint32_t refs[kSlots];

    uint32_t Match(uint8_t tag) const {
#ifdef __SSE2__
      const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi8(tag))) & ((1 << kSlots) - 1);
#else
      uint32_t matches = 0;
      for (size_t slot = 0; slot < kSlots; ++slot) matches |= (tags[slot] == tag) << slot;
      return matches;
#endif
    }
  };
  static_assert(sizeof(Bucket) == 64);

  // What an index of no buckets prefetches and guesses from. It is never written.
  static char* None() {
    static Bucket none{};
    return reinterpret_cast<char*>(&none);
  }

  // An index that is smaller than a page has a block of its own size.
  void Reallocate(size_t page_count, size_t first_page_bytes) {
    auto allocate = [&](size_t bytes) {
      return static_cast<char*>(pool_->allocate(bytes, alignof(Bucket)));
    };
    while (pages_.size() < page_count) pages_.push_back(allocate(pool_->page_bytes()));
    for (; pages_.size() > page_count; pages_.pop_back()) {
      pool_->deallocate(pages_.back(), pool_->page_bytes());
    }
    if (first_page_bytes == first_page_bytes_) return;
    char* const old =
        std::exchange(pages_[0], first_page_bytes ? allocate(first_page_bytes) : None());
    if (first_page_bytes_) pool_->deallocate(old, first_page_bytes_);
    first_page_bytes_ = first_page_bytes;
  }

  static uint32_t OverflowBit(uint64_t hash) { return 1u << (hash >> 14 & 31); }
  size_t Home(uint32_t position) const { return (position * uint64_t{bucket_count_}) >> 32; }
  size_t After(size_t i) const { return i + 1 == bucket_count_ ? 0 : i + 1; }
  Bucket& At(size_t i) const {
    return reinterpret_cast<Bucket*>(pages_[i >> page_shift_])[i & ((1u << page_shift_) - 1)];
  }

  PagePool* pool_;
  uint64_t multiplier_;
  uint32_t page_shift_ = 0;
  size_t bucket_count_ = 0, inserted_ = 0, first_page_bytes_ = 0;
  std::vector<char*> pages_{None()};
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_KEY_INDEX_H_
