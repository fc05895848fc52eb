#ifndef CC_TABLE_UPDATE_INITIALIZER_H_
#define CC_TABLE_UPDATE_INITIALIZER_H_

#include <cmath>

#include "cc/base/hash.h"
#include "cc/base/simd.h"
#include "cc/table/settings.h"

namespace tf_ps {

// The first values of a key's weights: a pure function of the seeds and the key.
inline void Initialize(const Initializer& initializer, Purpose part, uint64_t table_seed,
                       uint64_t key, uint32_t count, float* __restrict out) {
  const float offset = initializer.offset, scale = initializer.scale;
  if (scale == 0) {
    for (size_t i = 0; i < count; ++i) out[i] = offset;
    return;
  }
  const uint64_t draw = Draw(part, table_seed, key, initializer.seed);
  if (initializer.kind == Initializer::Kind::kUniform) {
    TF_PS_INDEPENDENT
    for (uint32_t i = 0; i < count; ++i) out[i] = offset + scale * Unit(Expand(draw, i));
    return;
  }
  if (initializer.kind == Initializer::Kind::kTruncatedNormal) {
    // As Keras: a value beyond two standard deviations is drawn again.
    for (uint32_t i = 0, next = 0; i < count; next += 2) {
      const double radius = std::sqrt(-2 * std::log(1.0 - Unit(Expand(draw, next))));
      const double normal = radius * std::cos(2 * M_PI * Unit(Expand(draw, next + 1)));
      if (std::abs(normal) <= 2) out[i++] = static_cast<float>(offset + scale * normal);
    }
    return;
  }
  // Box-Muller, in double: C libraries differ in the last bit, and rounding to float hides that.
  for (uint32_t i = 0; i < count; i += 2) {
    const double radius = scale * std::sqrt(-2 * std::log(1.0 - Unit(Expand(draw, i))));
    const double angle = 2 * M_PI * Unit(Expand(draw, i + 1));
    out[i] = static_cast<float>(offset + radius * std::cos(angle));
    if (i + 1 < count) out[i + 1] = static_cast<float>(offset + radius * std::sin(angle));
  }
}

}  // namespace tf_ps

#endif  // CC_TABLE_UPDATE_INITIALIZER_H_
