// Weight decay of every row at every step, charged to a row when it is next read or updated.
//
// A table keeps a clock of how often its weights have been halved so far, and a row keeps a stamp
// of what that clock said when its weights were stored. A sum of logarithms cannot underflow, as
// the product of the steps' factors would.
#ifndef CC_TABLE_UPDATE_DENSE_DECAY_H_
#define CC_TABLE_UPDATE_DENSE_DECAY_H_

#include <algorithm>
#include <array>
#include <cmath>

#include "cc/base/simd.h"
#include "cc/table/rows/row.h"

namespace tf_ps {

// A clock's reading, a stamp, or one step's advance.
struct Halvings {
  double wide = 0, vector = 0;

  explicit operator bool() const { return wide != 0 || vector != 0; }
  Halvings operator+(Halvings other) const { return {wide + other.wide, vector + other.vector}; }
  Halvings operator-(Halvings other) const { return {wide - other.wide, vector - other.vector}; }
};

// For a step that takes `share` off every weight. As floats, half a billion equal steps add up
// exactly in a double, so servers agree whatever the order in which workers reach them.
inline float HalvingsOfStep(double share) { return -std::log1p(-share) / M_LN2; }

namespace internal {

constexpr int kPartsOfHalving = 256;

// exp(-x) for x from 0 to 1. Not the C library's, whose last bit differs between machines.
constexpr double ExpOfMinus(double x) {
  double sum = 1;
  for (int term = 24; term > 0; --term) sum = 1 - sum * x / term;
  return sum;
}

inline constexpr auto kRemaining = [] {
  std::array<double, kPartsOfHalving> shares{};
  for (int i = 0; i < kPartsOfHalving; ++i) shares[i] = ExpOfMinus(M_LN2 * i / kPartsOfHalving);
  return shares;
}();

}  // namespace internal

// 2 to the power of -|halvings|, within 5e-10 of it, and exactly 1 for none. It has no branch,
// since whether a row was in the last step cannot be predicted.
inline double Remaining(double halvings) {
  using internal::kPartsOfHalving;
  constexpr double kEnough = 512;  // to take any float to zero
  // Adding this rounds to a whole number of parts, and leaves that number in the lowest bits.
  constexpr double kRounder = 0x1p52 / kPartsOfHalving;
  halvings =
      BitCast<double>(std::min(BitCast<uint64_t>(halvings) << 1 >> 1, BitCast<uint64_t>(kEnough)));
  const double rounded = halvings + kRounder, rest = halvings - (rounded - kRounder);
  const uint32_t parts = BitCast<uint64_t>(rounded);
  const uint64_t coarse = BitCast<uint64_t>(internal::kRemaining[parts % kPartsOfHalving]) -
                          (uint64_t{parts / kPartsOfHalving} << 52);
  return BitCast<double>(coarse) * (1 - rest * M_LN2 + rest * rest * (M_LN2 * M_LN2 / 2));
}

// In double: a factor that was rounded to float would be off in the same direction at every step.
inline void Scale(const float* weights, size_t count, double factor, float* out) {
  TF_PS_INDEPENDENT
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<float>(weights[i] * factor);
}

inline void Scale(float* weights, size_t count, double factor) {
  Scale(weights, count, factor, weights);
}

// Only a row of a table whose clock has started has stamps. That of a part which the row has not
// earned is 0, so first values decay from the table's first step on, as a dense matrix's would.
inline Halvings StampOf(const Row& row, bool wide) {
  const char* start = reinterpret_cast<const char*>(&row);
  Halvings stamp;
  std::memcpy(&stamp.vector, start - 8, 8);
  if (wide) std::memcpy(&stamp.wide, start - 16, 8);
  return stamp;
}

inline void SetStamp(Row& row, bool wide, Halvings stamp) {
  char* start = reinterpret_cast<char*>(&row);
  std::memcpy(start - 8, &stamp.vector, 8);
  if (wide) std::memcpy(start - 16, &stamp.wide, 8);
}

// What weights are multiplied by, if they were stored `owed` halvings ago.
struct DecayFactors {
  DecayFactors() = default;
  DecayFactors(Halvings owed, bool has_wide) : vector(Remaining(owed.vector)) {
    if (has_wide) wide = owed.wide == owed.vector ? vector : Remaining(owed.wide);
  }

  // To the wide weight, if there is one, and the vector after it.
  void Apply(float* weights, bool has_wide, size_t dim) const {
    if (has_wide) Scale(weights, 1, wide);
    Scale(weights + has_wide, dim, vector);
  }

  double wide = 1, vector = 1;
};

}  // namespace tf_ps

#endif  // CC_TABLE_UPDATE_DENSE_DECAY_H_
