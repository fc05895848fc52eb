#ifndef CC_BASE_PAGE_POOL_H_
#define CC_BASE_PAGE_POOL_H_

#include <atomic>
#include <bitset>
#include <cstddef>
#include <map>
#include <memory_resource>
#include <mutex>
#include <set>
#include <unordered_set>
#include <vector>

namespace tf_ps {

// All the memory of one table: its rows, its index and its pending deletions. Thread-safe.
//
// A block of exactly page_bytes() is a page. Pages lie in huge pages of the kernel, and go back to
// it when they are freed, but for a few. So do large blocks. Others come from the heap, so that a
// small table stays small.
// The contents of a new block are arbitrary, and allocating throws kResourceExhausted. What is
// still allocated when the pool is destroyed goes with it.
class PagePool : public std::pmr::memory_resource {
 public:
  // Pages hold at least 32 rows of `row_bytes`.
  explicit PagePool(size_t row_bytes);
  PagePool(const PagePool&) = delete;
  ~PagePool() override;

  size_t page_bytes() const { return page_bytes_; }

  // The bytes that this pool keeps from the rest of the machine, and those of all pools.
  size_t held() const { return held_; }
  static uint64_t held_by_all();

 private:
  static constexpr size_t kSlabBytes = 16 << 20, kLeastPageBytes = 64 << 10;

  // The kernel backs a `huge` slab two megabytes at a time, so its pages in use have no gaps.
  struct Slab {
    std::bitset<kSlabBytes / kLeastPageBytes> used;
    bool huge = true;
  };

  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* block, size_t bytes, size_t alignment) override;
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  char* TakePage();
  void FreePage(char* page);
  void ReturnPage(char* page);
  void AddSlab();
  size_t BytesOf(const Slab& slab) const;
  void Account(ptrdiff_t bytes);

  size_t page_bytes_ = kLeastPageBytes;
  std::atomic<size_t> held_{0};
  std::mutex mutex_;
  std::map<char*, Slab> slabs_;
  std::set<char*> slabs_with_room_;
  std::set<char*> to_collapse_;     // the huge pages of slabs that are full again
  std::vector<char*> spare_pages_;  // freed, but still in use as far as their slabs know
  std::unordered_set<void*> heap_blocks_;
  std::map<void*, size_t> mapped_blocks_;
};

}  // namespace tf_ps

#endif  // CC_BASE_PAGE_POOL_H_
