// Vectors stored in 16 or 8 bits.
#ifndef CC_TABLE_ROWS_PRECISION_H_
#define CC_TABLE_ROWS_PRECISION_H_

#include <algorithm>
#include <cmath>
#include <vector>

#include "cc/base/hash.h"
#include "cc/base/simd.h"
#include "cc/table/settings.h"

namespace tf_ps {

// Each encoder takes 16 bits of `noise` and rounds up with the probability that keeps the mean
// exact. kNearest in their place rounds to the nearest value.
constexpr uint32_t kNearest = 0x8000;

inline float FromBfloat16(uint16_t half) { return BitCast<float>(uint32_t{half} << 16); }

inline uint16_t ToBfloat16(float value, uint32_t noise) {
  const uint32_t bits = BitCast<uint32_t>(value);
  const uint32_t magnitude = std::min((bits & 0x7FFFFFFF) + noise, 0x7F7FFFFFu);
  return ((bits & 0x80000000) | magnitude) >> 16;
}

inline float FromFloat16(uint16_t half) {
  const int32_t magnitude = half & 0x7FFF;
  const uint32_t normal = (magnitude << 13) + (112 << 23);
  const uint32_t subnormal = BitCast<uint32_t>(magnitude * 0x1p-24f);
  return BitCast<float>((half & 0x8000u) << 16 | (magnitude < 0x400 ? subnormal : normal));
}

// Saturates at 65504.
inline uint16_t ToFloat16(float value, uint32_t noise) {
  const uint32_t bits = BitCast<uint32_t>(value);
  const int32_t magnitude = std::min<int32_t>(bits & 0x7FFFFFFF, 0x477FE000);
  constexpr int32_t kSmallestNormal = 113 << 23;
  const int32_t normal = (magnitude - (112 << 23) + static_cast<int32_t>(noise >> 3)) >> 13;
  const float small = BitCast<float>(std::min(magnitude, kSmallestNormal));
  const int32_t subnormal = (static_cast<int32_t>(small * 0x1p40f) + noise) >> 16;
  return (bits >> 16 & 0x8000) | (magnitude < kSmallestNormal ? subnormal : normal);
}

// A scale, and then whole multiples of it, of which the largest is 127 or -127. The scale has only
// 16 significant bits, so that each product is exact. Storing what was loaded then changes nothing,
// and a checkpoint of floats is exact too.
template <class Noise>
void StoreInt8(const float* __restrict values, size_t dim, void* stored, Noise noise) {
  constexpr uint32_t kLeast = 27 << 23, kMost = 253 << 23;  // about 1e-30 and 1e38
  uint32_t largest = 0;
  for (size_t i = 0; i < dim; ++i) {
    largest = std::max(largest, BitCast<uint32_t>(values[i]) & 0x7FFFFFFF);
  }
  const float top = BitCast<float>(std::clamp(largest, kLeast, kMost));
  const float scale = BitCast<float>((BitCast<uint32_t>(top / 127) + (noise(dim) >> 8)) & ~0xFFu);
  *static_cast<float*>(stored) = largest < kLeast ? 0 : scale;
  auto* __restrict steps = static_cast<int8_t*>(stored) + sizeof scale;
  TF_PS_INDEPENDENT
  for (uint32_t i = 0; i < dim; ++i) {
    const float ratio = std::min(127.0f, std::max(-127.0f, values[i] / scale));
    const float exact = std::abs(values[i]) >= top ? std::copysign(127.0f, values[i]) : ratio;
    const int32_t step = (static_cast<int32_t>(exact * 0x1p16f) + int32_t(noise(i))) >> 16;
    steps[i] = largest < kLeast ? 0 : step;
  }
}

inline void LoadVector(Precision precision, const void* stored, size_t dim, float* __restrict out) {
  const auto* halves = static_cast<const uint16_t*>(stored);
  const auto* floats = static_cast<const float*>(stored);
  if (precision == Precision::kFloat32) {
    std::memcpy(out, floats, dim * sizeof(float));
  } else if (precision == Precision::kInt8) {
    const auto* steps = static_cast<const int8_t*>(stored) + sizeof(float);
    TF_PS_INDEPENDENT
    for (size_t i = 0; i < dim; ++i) out[i] = floats[0] * steps[i];
  } else if (precision == Precision::kFloat16) {
    TF_PS_INDEPENDENT
    for (size_t i = 0; i < dim; ++i) out[i] = FromFloat16(halves[i]);
  } else {
    TF_PS_INDEPENDENT
    for (size_t i = 0; i < dim; ++i) out[i] = FromBfloat16(halves[i]);
  }
}

// `noise(i)` gives the noise for the i-th value.
template <class Noise>
void StoreVector(Precision precision, const float* __restrict values, size_t dim, void* stored,
                 Noise noise) {
  auto* halves = static_cast<uint16_t*>(stored);
  if (precision == Precision::kFloat32) {
    std::memcpy(stored, values, dim * sizeof(float));
  } else if (precision == Precision::kInt8) {
    StoreInt8(values, dim, stored, noise);
  } else if (precision == Precision::kFloat16) {
    TF_PS_INDEPENDENT
    for (uint32_t i = 0; i < dim; ++i) halves[i] = ToFloat16(values[i], noise(i));
  } else {
    TF_PS_INDEPENDENT
    for (uint32_t i = 0; i < dim; ++i) halves[i] = ToBfloat16(values[i], noise(i));
  }
}

inline void StoreVector(Precision precision, const float* values, size_t dim, void* stored) {
  StoreVector(precision, values, dim, stored, [](uint32_t) { return kNearest; });
}

__attribute__((noinline)) inline void RoundToInt8(float* values, size_t dim) {
  thread_local std::vector<float> stored;
  stored.resize(dim / 4 + 2);
  Vectorised(dim, [&, bytes = stored.data()](size_t width) {
    StoreVector(Precision::kInt8, values, width, bytes);
    LoadVector(Precision::kInt8, bytes, width, values);
  });
}

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_PRECISION_H_
