#ifndef CC_TABLE_ROWS_SHARD_H_
#define CC_TABLE_ROWS_SHARD_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "cc/base/simd.h"
#include "cc/table/rows/arena_copy.h"
#include "cc/table/rows/index_rebuild.h"
#include "cc/table/rows/sweep.h"
#include "cc/table/tiering/cold_rows.h"

namespace tf_ps {

// The rows of one 64th of a table's keys. Callers lock it around every use. With tiering, some
// are in `cold()`, and what does not name those is about the hot ones, in memory.
//
// What goes over all rows is its upkeep: sweeps, closing the gaps that they leave, and rebuilding
// the index. That is begun at one moment and done in pieces, so the lock is never held for long.
// Meanwhile, Settle a key before using its row.
class alignas(64) Shard {
 public:
  static constexpr size_t kIndexBytesPerRow = 10;  // on average
  static constexpr uint64_t kAwaited = ~uint64_t{0};

  // About a tenth of a millisecond of upkeep. Tests lower it.
  static std::atomic<size_t> rows_in_piece;

  struct Extent {
    Row* row;
    const char* start;
    size_t bytes;
  };
  // What a snapshot has yet to take.
  struct Copy {
    ArenaCopy short_rows, full_rows;
  };

  Shard(PagePool& pool, const RowLayout& layout, size_t number, uint64_t salt);
  ~Shard() { delete cold(); }

  void lock() const {
    if (try_lock()) return;
    ++waiting_;
    mutex_.lock();
    ++turns_, --waiting_;
  }
  bool try_lock() const { return mutex_.try_lock(); }
  void unlock() const {
    last_hot_bytes_.store(hot_bytes(), std::memory_order_relaxed);
    if (cold()) last_cold_bytes_.store(cold_bytes(), std::memory_order_relaxed);
    // It is not in the lock's cache line, and a store would take its own from the other cores.
    if (has_upkeep() != had_upkeep()) had_upkeep_.store(has_upkeep(), std::memory_order_release);
    mutex_.unlock();
  }
  // Call it, unlocked, between the pieces of a long job. Or that would have the lock again before
  // anyone who waits for it has woken.
  void LetOthersIn() const;
  // As of the last unlock. These need no lock.
  bool had_upkeep() const { return had_upkeep_.load(std::memory_order_acquire); }
  size_t last_hot_bytes() const { return last_hot_bytes_.load(std::memory_order_relaxed); }
  size_t last_bytes() const {
    return last_hot_bytes() + last_cold_bytes_.load(std::memory_order_relaxed);
  }

  size_t size() const { return short_.size() + full_.size(); }
  size_t full_rows() const { return full_.size(); }
  size_t hot_bytes() const { return short_.bytes() + full_.bytes(); }

  // Null until it has had a row on disk. It needs no lock.
  ColdRows* cold() const { return cold_.load(std::memory_order_acquire); }
  void SetCold(std::unique_ptr<ColdRows> cold) { cold_ = cold.release(); }
  size_t cold_rows() const { return cold() ? cold()->size() : 0; }
  // What those would take in memory.
  size_t cold_bytes() const {
    const size_t full = cold() ? cold()->full_rows() : 0;
    return full * full_.row_bytes() + (cold_rows() - full) * short_.row_bytes();
  }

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

  // For prefetches, in the order in which a lookup needs them.
  void Prefetch() const { PrefetchLineToWrite(&mutex_), PrefetchBytes(this, sizeof *this); }
  void PrefetchPageLists() const { index_.PrefetchPageList(), full_.PrefetchPageList(); }
  const void* BucketOf(uint64_t hash) const { return index_.BucketOf(hash); }
  bool Guess(uint64_t hash, uint32_t& ref) const { return index_.Guess(hash, ref); }
  // The row, and the memory of its stamps and of up to `bytes` of it.
  Extent ExtentOf(uint32_t ref, size_t bytes) const {
    Row* row = Get(ref);
    return {row, full_.StartOf(*row), stamp_bytes() + (ref & kFullBit ? bytes : short_bytes_)};
  }

  // A new row of stage kCounted, with room for a vector if `full`. The key must be absent.
  Row* Add(uint64_t hash, uint64_t key, bool full) {
    if (index_.full() || rebuild_) MakeRoomInIndex();
    const uint32_t ref = Allocate(full);
    index_.Insert(hash, ref);
    if (rebuild_) rebuild_->Insert(hash, ref);
    SetHeader(*Get(ref), has_counts_, {key, {}, -1, 0, Stage::kCounted, 0});
    if (stamp_bytes()) std::memset(full_.StartOf(*Get(ref)), 0, stamp_bytes());
    return Get(ref);
  }

  // Moves a row into or out of room for a vector, and returns its new place.
  Row* Resize(uint64_t hash, uint64_t key, bool full);

  bool Erase(uint64_t key);

  // Copies a row in that has stamps before it, and takes one out, without serving hearing of
  // either.
  void Adopt(Row& row);
  void Forget(uint64_t key);
  // About `bytes` of rows, to go to the disk.
  std::vector<Row*> LeastUsed(size_t bytes);

  // Begins to give the room of erased rows back, if it is more than this share of the rows.
  void Trim(double share = 1);

  // Gives each row, present and future, room for its stamps, unless it has that.
  void AddStamps(size_t stamp_bytes);

  // Takes in the rows of a snapshot, and their stamps if the shard has stamps. None can be found
  // before EndFill.
  void Fill(std::string_view short_rows, std::string_view full_rows, std::string_view stamps);
  void EndFill() { RebuildIndex(2 * size()); }
  bool has_index() const { return index_.bucket_count() > 0; }

  // Nothing of its snapshot has come yet, but perhaps some of the index of its cold rows.
  bool awaits_snapshot() const { return snapshot_position == kAwaited; }

  // While there is a copy, call Preserve before changing a row in place.
  void BeginCopy() { copy_.reset(new Copy{ArenaCopy(short_), ArenaCopy(full_)}); }
  void EndCopy() { copy_.reset(); }
  Copy* copy() const { return copy_.get(); }
  void Preserve(uint64_t key) {
    if (const uint32_t* entry = Entry(Mix(key), key)) PreservePlace(*entry);
  }

  // Short rows first. Call FinishSweeps before.
  template <class Visit>
  void ForEach(Visit visit) const {
    for (const RowArena* arena : {&short_, &full_}) {
      arena->ForEach([&](Row& row, uint32_t) { visit(row); });
    }
  }

  // The rows whose position is in [first, last]. Ranges that tile give each key once, whatever
  // happens to the shard between the calls.
  std::vector<Row*> RowsBetween(uint32_t first, uint32_t last);
  // It reads no others. Both settle the rows that they give.
  std::vector<Row*> RowsWithTag(uint8_t tag);

  // It follows the sweeps that are under way. A small shard has no upkeep left afterwards.
  template <class Keep>
  void BeginSweep(Keep keep, uint64_t* tally = nullptr) {
    if (!std::is_invocable_v<Keep, const Row&>) PreserveAll();  // it can change the rows
    sweeps_.emplace_back(std::move(keep), tally, short_, full_);
    if (size() <= rows_in_piece) FinishUpkeep();
  }
  // Whether one that counts its evictions there is under way.
  bool IsSweeping(const uint64_t& tally) const;
  // Gives the key's row its turn in each sweep, which may evict it.
  void Settle(uint64_t key);
  // These go on for so many rows, and return false if there was nothing to do. Upkeep moves rows.
  bool AdvanceSweep(size_t places);
  bool AdvanceUpkeep(size_t places);
  // At once, and an eviction of cold rows too. Rows::FinishUpkeep lets others in.
  void FinishSweeps();

  void NoteDeletion(uint64_t key, uint8_t marks) {
    if (marks & (kPublished | kExported)) deletions.push_back(key);
  }

  std::pmr::vector<uint64_t> deletions;  // of keys that serving still has
  size_t deletions_in_export = 0;        // how many of them, from the front
  uint64_t evicted_for_memory = 0, evicted_by_last_shrink = 0;
  uint64_t snapshot_position = 0;  // of the last change that its snapshot held, if it came from one

 private:
  Row* Get(uint32_t ref) const { return (ref & kFullBit ? full_ : short_).Get(ref & ~kFullBit); }
  uint32_t Allocate(bool full) {
    const uint32_t ref = full ? full_.Allocate() | kFullBit : short_.Allocate();
    PreservePlace(ref);
    for (Sweep& sweep : sweeps_) sweep.SpendTurn(ref);
    return ref;
  }
  void Free(uint32_t ref) {
    PreservePlace(ref);
    (ref & kFullBit ? full_ : short_).Free(ref & ~kFullBit);
  }
  void Remove(uint64_t hash, uint32_t* entry);
  void Delete(uint64_t hash, uint32_t* entry);  // of which serving hears
  void PreservePlace(uint32_t ref) {
    if (copy_) (ref & kFullBit ? copy_->full_rows : copy_->short_rows).Preserve(ref & ~kFullBit);
  }
  void PreserveAll() {
    if (copy_) copy_->short_rows.Advance(), copy_->full_rows.Advance();
  }
  uint32_t* Entry(uint64_t hash, uint64_t key) const {
    return index_.Find(hash, [&](uint32_t ref) { return Get(ref)->key == key; });
  }
  std::vector<Row*> Settled(const std::vector<uint32_t>& refs);

  // Returns whether the row is still there.
  bool SettlePlace(uint32_t ref);
  void EvictDoomed(Sweep& sweep);
  bool has_upkeep() const {
    return rebuild_ || !sweeps_.empty() || is_compacting() || (cold() && cold()->is_evicting());
  }
  void FinishUpkeep();

  void BeginCompaction() { short_.BeginCompaction(), full_.BeginCompaction(); }
  bool is_compacting() const { return short_.is_compacting() || full_.is_compacting(); }
  bool AdvanceCompaction(size_t places);

  // No more than the index has, so that a rebuild in place seldom needs memory.
  size_t CapacityToKeep() const {
    return std::min(2 * size(), index_.bucket_count() * KeyIndex::kEntriesPerBucket);
  }
  size_t BucketsFor(size_t capacity) const;
  // From the reference `first`, short rows before full ones. Returns where to go on.
  uint32_t IndexRows(KeyIndex& index, uint32_t first, size_t places) const;
  void RebuildIndex(size_t capacity);
  void BeginRebuild(size_t capacity);
  bool AdvanceRebuild(size_t places);
  void MakeRoomInIndex();

  mutable std::mutex mutex_;
  mutable std::atomic<size_t> last_hot_bytes_{0};
  std::atomic<ColdRows*> cold_{nullptr};
  std::unique_ptr<Copy> copy_;
  std::unique_ptr<IndexRebuild> rebuild_;
  std::vector<Sweep> sweeps_;  // the oldest first
  KeyIndex index_;
  RowArena short_, full_;
  uint32_t short_bytes_;
  uint16_t number_;
  bool has_counts_;
  mutable std::atomic<bool> had_upkeep_{false};
  mutable std::atomic<size_t> last_cold_bytes_{0};
  mutable std::atomic<uint32_t> waiting_{0}, turns_{0};  // for the lock, and taken after a wait
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_SHARD_H_
