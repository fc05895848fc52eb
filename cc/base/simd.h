// Plain loops, compiled once for any processor and once for AVX2, and chosen at run time.
// Both give the same bits: there is no fused multiply-add, and sums have a fixed order.
#ifndef CC_BASE_SIMD_H_
#define CC_BASE_SIMD_H_

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tf_ps {

// TF_PS_SIMD=portable turns AVX2 off.
inline bool UsesAvx2() {
#ifdef __x86_64__
  static const bool uses = [] {
    const char* choice = std::getenv("TF_PS_SIMD");
    return __builtin_cpu_supports("avx2") && !(choice && std::strcmp(choice, "portable") == 0);
  }();
  return uses;
#else
  return false;
#endif
}

namespace internal {

// GCC 12 can address two arrays of a loop from a null base, take that for a null access, conclude
// that the function has no effect, and drop its calls. This says that it has one.
inline void HasEffects() { asm volatile("" ::: "memory"); }

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx2"), flatten)) void RunWithAvx2(const Body& body) {
  HasEffects();
  body();
}
#endif
template <class Body>
__attribute__((flatten)) void RunPortably(const Body& body) {
  HasEffects();
  body();
}
}  // namespace internal

// Runs `body`, with all that it calls inlined and compiled for the best instructions at hand.
template <class Body>
void Vectorised(const Body& body) {
#ifdef __x86_64__
  if (UsesAvx2()) return internal::RunWithAvx2(body);
#endif
  internal::RunPortably(body);
}

// As above, for `body(width)`. The commonest widths are constants there, so their loops unroll.
template <class Body>
void Vectorised(size_t width, const Body& body) {
  switch (width) {
    case 1:
      return Vectorised([&] { body(1); });
    case 8:
      return Vectorised([&] { body(8); });
    case 16:
      return Vectorised([&] { body(16); });
    case 32:
      return Vectorised([&] { body(32); });
    default:
      return Vectorised([&] { body(width); });
  }
}

// Goes before a loop over a row whose steps are independent. Without it GCC unrolls a loop of
// constant length first, and then leaves much of it scalar.
#if defined(__clang__)
#define TF_PS_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define TF_PS_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 2")
#endif

template <class To, class From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // or GCC takes a function that only prefetches for pure, and drops its calls
}

// Fetched for reading, a line that another core has written would take a second exchange with it.
inline void PrefetchLineToWrite(const void* address) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(address));  // the builtin needs -mprfchw
#else
  __builtin_prefetch(address, 1);
#endif
}

inline void PrefetchBytes(const void* start, size_t bytes) {
  const char* first = static_cast<const char*>(start);
  for (size_t offset = 0; offset < bytes; offset += 64) PrefetchLine(first + offset);
  PrefetchLine(first + bytes - 1);
}

// Treats subnormal floats as zero, or does not, while it lives. TensorFlow's threads do and others
// do not, so without it a result would depend on the thread that computed it.
template <bool kFlushes>
class Subnormals {
 public:
#if defined(__x86_64__)
  Subnormals() : saved_(_mm_getcsr()) { _mm_setcsr(With(0x8040)); }
  ~Subnormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  Subnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" ::"r"(With(1 << 24)));
  }
  ~Subnormals() { asm volatile("msr fpcr, %0" ::"r"(saved_)); }
#endif

 private:
  uint64_t With(uint64_t bits) const { return kFlushes ? saved_ | bits : saved_ & ~bits; }

  uint64_t saved_ = 0;
};
using FlushSubnormals = Subnormals<true>;
using KeepSubnormals = Subnormals<false>;

}  // namespace tf_ps

#endif  // CC_BASE_SIMD_H_
