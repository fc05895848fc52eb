#ifndef CC_TABLE_PAGE_POOL_H_
#define CC_TABLE_PAGE_POOL_H_

#include <cstddef>
#include <mutex>
#include <vector>

namespace tf_ps {

// Pages of one size, for a table's rows and its index alike: what one frees the other reuses, so
// nothing fragments, and all of it lies in huge pages. Thread-safe.
class PagePool {
 public:
  // Pages hold at least 32 rows of `row_bytes`.
  explicit PagePool(size_t row_bytes);
  PagePool(const PagePool&) = delete;
  ~PagePool();

  size_t page_bytes() const { return page_bytes_; }
  size_t bytes_handed_out() const;

  // Its contents are arbitrary. Throws kResourceExhausted.
  char* Allocate();
  void Free(char* page);

 private:
  void AddSlab();

  size_t page_bytes_;
  mutable std::mutex mutex_;
  std::vector<char*> slabs_, free_;
  size_t used_in_slab_ = 0;
};

}  // namespace tf_ps

#endif  // CC_TABLE_PAGE_POOL_H_
