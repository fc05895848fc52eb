#ifndef CC_BASE_PAGE_POOL_H_
#define CC_BASE_PAGE_POOL_H_

#include <atomic>
#include <bitset>
#include <cstddef>
#include <map>
#include <memory_resource>
#include <mutex>
#include <set>
#include <unordered_map>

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
    std::set<char*>::node_type while_full;  // its entry of `slabs_with_room_`
  };
  // Freed, but still in use as far as its slab knows. They list themselves, so freeing cannot fail.
  struct SparePage {
    SparePage* next;
  };

  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* block, size_t bytes, size_t alignment) override;
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  char* TakePage();
  char* TakeSparePage();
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
  std::set<char*> to_collapse_;  // the huge pages of slabs that are full again
  SparePage* first_spare_ = nullptr;
  size_t spare_pages_ = 0;
  std::unordered_map<void*, size_t> blocks_;  // other than pages, with their bytes
};

}  // namespace tf_ps

#endif  // CC_BASE_PAGE_POOL_H_
