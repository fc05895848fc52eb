#include "cc/table/page_pool.h"

#include <sys/mman.h>

#include <cstdint>

#include "cc/table/error.h"

namespace tf_ps {
namespace {

constexpr size_t kHugePage = 2 << 20, kSlabBytes = 16 << 20;
constexpr int kMadviseCollapse = 25;  // Linux 6.1; older headers lack the name

}  // namespace

PagePool::PagePool(size_t row_bytes) : page_bytes_(64 << 10) {
  while (page_bytes_ < 32 * row_bytes) page_bytes_ *= 2;
  Require(page_bytes_ <= kSlabBytes, "a row of ", row_bytes, " bytes is too large");
}

PagePool::~PagePool() {
  for (char* slab : slabs_) munmap(slab, kSlabBytes);
}

size_t PagePool::bytes_handed_out() const {
  std::lock_guard lock(mutex_);
  return slabs_.empty() ? 0 : (slabs_.size() - 1) * kSlabBytes + used_in_slab_;
}

char* PagePool::Allocate() {
  std::lock_guard lock(mutex_);
  if (!free_.empty()) {
    char* page = free_.back();
    free_.pop_back();
    return page;
  }
  if (slabs_.empty() || used_in_slab_ == kSlabBytes) AddSlab();
  used_in_slab_ += page_bytes_;
  return slabs_.back() + used_in_slab_ - page_bytes_;
}

void PagePool::Free(char* page) {
  std::lock_guard lock(mutex_);
  free_.push_back(page);
}

void PagePool::AddSlab() {
  void* mapped = mmap(nullptr, kSlabBytes + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    Fail(Code::kResourceExhausted, "no memory is left for new rows; set Retention(max_bytes=...)");
  }
  // The highest aligned place: mappings grow downwards, so slabs then adjoin and count as one.
  const size_t skipped = kHugePage - reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* slab = static_cast<char*>(mapped) + skipped;
  munmap(mapped, skipped);
  if (skipped < kHugePage) munmap(slab + kSlabBytes, kHugePage - skipped);
  slabs_.push_back(slab);
  used_in_slab_ = 0;
  // A small table touches a little of many pages, and huge pages would make all of that resident.
  madvise(slab, kSlabBytes, slabs_.size() == 1 ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  if (slabs_.size() == 2) {
    madvise(slabs_[0], kSlabBytes, MADV_HUGEPAGE);
    madvise(slabs_[0], kSlabBytes, kMadviseCollapse);
  }
}

}  // namespace tf_ps
