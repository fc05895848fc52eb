#include "tests/cc/failing_allocation.h"

#include <dlfcn.h>

#include <new>
#include <optional>
#include <utility>

namespace {

thread_local std::optional<size_t> allocations_left;

// The operators that these replace, which may be a sanitizer's.
template <class Function>
Function* Next(const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, symbol));
}

}  // namespace

void* operator new(size_t bytes) {
  static const auto next = Next<void*(size_t)>("_Znwm");
  if (allocations_left && (*allocations_left)-- == 0) {
    allocations_left.reset();
    throw std::bad_alloc();
  }
  return next(bytes);
}

void operator delete(void* memory) noexcept {
  static const auto next = Next<void(void*)>("_ZdlPv");
  next(memory);
}

void operator delete(void* memory, size_t bytes) noexcept {
  static const auto next = Next<void(void*, size_t)>("_ZdlPvm");
  next(memory, bytes);
}

namespace tf_ps {

bool FailsAfter(size_t allocations, const std::function<void()>& work) {
  allocations_left = allocations;
  try {
    work();
  } catch (const std::exception&) {
    if (allocations_left) throw;
  }
  return !std::exchange(allocations_left, std::nullopt);
}

}  // namespace tf_ps
