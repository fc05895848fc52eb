#include "cc/base/page_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "cc/base/error.h"

namespace tf_ps {
namespace {

constexpr size_t kHugePage = 2 << 20, kLeastMappedBytes = 1 << 20;
constexpr size_t kHeapOverhead = 64;  // malloc's header, and the block's entry in the pool's map
// Returning a page splits a huge one, which is costly to join again. This share of a table covers
// what the eviction of one shard, or its new index, frees and soon takes again.
constexpr size_t kHeldForEachSpareByte = 256;
constexpr int kMadviseCollapse = 25;  // Linux 6.1; older headers lack the name

std::atomic<uint64_t> held_by_all_pools{0};

[[noreturn]] void FailForMemory() {
  Fail(Code::kResourceExhausted, "no memory is left for new rows; set Retention(max_bytes=...)");
}

bool IsMapped(size_t bytes) { return bytes >= kLeastMappedBytes; }

size_t BytesOfBlock(size_t bytes) { return IsMapped(bytes) ? bytes : bytes + kHeapOverhead; }

void* NewBlock(size_t bytes, size_t alignment) {
  void* block;
  if (IsMapped(bytes)) {
    block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) FailForMemory();
    madvise(block, bytes, MADV_HUGEPAGE);
  } else if (posix_memalign(&block, std::max(alignment, sizeof block), bytes) != 0) {
    FailForMemory();
  }
  return block;
}

void DeleteBlock(void* block, size_t bytes) {
  if (IsMapped(bytes)) {
    munmap(block, bytes);
  } else {
    std::free(block);
  }
}

}  // namespace

PagePool::PagePool(size_t row_bytes) {
  while (page_bytes_ < 32 * row_bytes) page_bytes_ *= 2;
  Require(page_bytes_ <= kSlabBytes, "a row of ", row_bytes, " bytes is too large");
}

PagePool::~PagePool() {
  for (const auto& [start, slab] : slabs_) munmap(start, kSlabBytes);
  for (const auto& [block, bytes] : blocks_) DeleteBlock(block, bytes);
  held_by_all_pools -= held_;
}

uint64_t PagePool::held_by_all() { return held_by_all_pools; }

void* PagePool::do_allocate(size_t bytes, size_t alignment) {
  std::lock_guard lock(mutex_);
  if (bytes == page_bytes_) return TakePage();
  void* const block = NewBlock(bytes, alignment);
  try {
    blocks_.emplace(block, bytes);
  } catch (const std::bad_alloc&) {
    DeleteBlock(block, bytes);
    FailForMemory();
  }
  Account(BytesOfBlock(bytes));
  return block;
}

void PagePool::do_deallocate(void* block, size_t bytes, size_t) {
  std::lock_guard lock(mutex_);
  if (bytes == page_bytes_) return FreePage(static_cast<char*>(block));
  blocks_.erase(block);
  DeleteBlock(block, bytes);
  Account(-BytesOfBlock(bytes));
}

char* PagePool::TakePage() {
  if (first_spare_ != nullptr) return TakeSparePage();
  if (slabs_with_room_.empty()) AddSlab();
  // Mappings grow downwards, so this is the oldest: the slabs that a shrink empties stay empty.
  char* const start = *slabs_with_room_.rbegin();
  Slab& slab = slabs_.at(start);
  const size_t before = BytesOf(slab);
  size_t number = 0;
  while (slab.used[number]) ++number;
  slab.used.set(number);
  Account(BytesOf(slab) - before);
  if (slab.used.count() * page_bytes_ == kSlabBytes) {
    slab.while_full = slabs_with_room_.extract(start);
    if (!std::exchange(slab.huge, true)) {
      madvise(start, kSlabBytes, MADV_HUGEPAGE);
      for (size_t at = 0; at < kSlabBytes; at += kHugePage) to_collapse_.insert(start + at);
    }
  }
  // One at a time, because the kernel copies it while the caller's shard is locked.
  if (!to_collapse_.empty()) {
    madvise(to_collapse_.extract(to_collapse_.begin()).value(), kHugePage, kMadviseCollapse);
  }
  return start + number * page_bytes_;
}

char* PagePool::TakeSparePage() {
  --spare_pages_;
  return reinterpret_cast<char*>(std::exchange(first_spare_, first_spare_->next));
}

void PagePool::FreePage(char* page) {
  first_spare_ = new (page) SparePage{first_spare_};
  ++spare_pages_;
  while (spare_pages_ * page_bytes_ > held_ / kHeldForEachSpareByte) ReturnPage(TakeSparePage());
}

void PagePool::ReturnPage(char* page) {
  auto& [start, slab] = *std::prev(slabs_.upper_bound(page));
  const size_t before = BytesOf(slab);
  if (std::exchange(slab.huge, false)) {
    // Or the kernel would fill the gaps in again, to make huge pages of them.
    madvise(start, kSlabBytes, MADV_NOHUGEPAGE);
    for (size_t at = 0; at < kSlabBytes; at += kHugePage) to_collapse_.erase(start + at);
    madvise(start + BytesOf(slab), kSlabBytes - BytesOf(slab), MADV_DONTNEED);
  }
  slab.used.reset((page - start) / page_bytes_);
  Account(BytesOf(slab) - before);
  if (slab.used.any()) {
    madvise(page, page_bytes_, MADV_DONTNEED);
    slabs_with_room_.insert(std::move(slab.while_full));
    return;
  }
  char* const empty = start;
  munmap(empty, kSlabBytes);
  slabs_with_room_.erase(empty);
  slabs_.erase(empty);
}

void PagePool::AddSlab() {
  void* mapped = mmap(nullptr, kSlabBytes + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) FailForMemory();
  // The highest aligned place: mappings grow downwards, so slabs then adjoin and count as one.
  const size_t skipped = kHugePage - reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* start = static_cast<char*>(mapped) + skipped;
  munmap(mapped, skipped);
  if (skipped < kHugePage) munmap(start + kSlabBytes, kHugePage - skipped);
  madvise(start, kSlabBytes, MADV_HUGEPAGE);
  slabs_.emplace(start, Slab{});
  slabs_with_room_.insert(start);
}

size_t PagePool::BytesOf(const Slab& slab) const {
  const size_t bytes = slab.used.count() * page_bytes_;
  return slab.huge ? (bytes + kHugePage - 1) / kHugePage * kHugePage : bytes;
}

void PagePool::Account(ptrdiff_t bytes) {
  held_ += bytes;
  held_by_all_pools += bytes;
}

}  // namespace tf_ps
