#include "cc/serving/row_format.h"

namespace tf_ps::serving {
namespace {

bool AllZero(const float* values, size_t count) {
  return std::all_of(values, values + count, [](float value) { return value == 0; });
}

// Rows are not aligned.
void ScaleFloats(char* floats, size_t count, double factor) {
  for (size_t i = 0; i < count; ++i) {
    float value;
    std::memcpy(&value, floats + 4 * i, 4);
    value *= factor;
    std::memcpy(floats + 4 * i, &value, 4);
  }
}

}  // namespace

Kind RowFormat::KindFor(const float* values) const {
  if (!AllZero(values + scalars(), dim)) return Kind::kFull;
  return AllZero(values, scalars()) ? Kind::kDeleted : Kind::kNarrow;
}

void RowFormat::Write(uint64_t place, Kind kind, const float* values, char* row) const {
  const uint64_t word = place << 8 | uint64_t(kind);
  std::memcpy(row, &word, 8);
  if (kind == Kind::kDeleted) return;
  const bool is_quantised = kind == Kind::kFull && int8;
  std::memcpy(row + 8, values, is_quantised ? 4 * scalars() : BytesOf(kind) - 8);
  if (!is_quantised) return;
  const float* vector = values + scalars();
  double largest = 0;
  for (size_t i = 0; i < dim; ++i) largest = std::max<double>(largest, std::fabs(vector[i]));
  const float scale = largest / 127;
  char* out = row + 8 + 4 * scalars();
  std::memcpy(out, &scale, 4);
  for (size_t i = 0; i < dim; ++i) out[4 + i] = int8_t(std::lrint(vector[i] * 127.0 / largest));
}

void RowFormat::Read(const char* row, bool with_counts, float* out) const {
  const size_t skipped = counts && !with_counts ? 2 : 0, wanted = scalars() - skipped;
  const Kind kind = row ? KindOf(row) : Kind::kDeleted;
  if (kind != Kind::kFull) std::fill_n(out, wanted + dim, 0.f);
  if (kind == Kind::kDeleted) return;
  std::memcpy(out, row + 8 + 4 * skipped, 4 * wanted);
  if (kind == Kind::kNarrow) return;
  const char* vector = row + 8 + 4 * scalars();
  if (!int8) return void(std::memcpy(out + wanted, vector, 4 * dim));
  float scale;
  std::memcpy(&scale, vector, 4);
  for (size_t i = 0; i < dim; ++i) out[wanted + i] = scale * int8_t(vector[4 + i]);
}

void RowFormat::Decay(char* row, const DecayFactors& factors) const {
  if (KindOf(row) == Kind::kDeleted) return;
  ScaleFloats(row + 8 + 8 * counts, wide, factors.wide);
  if (KindOf(row) == Kind::kNarrow) return;
  ScaleFloats(row + 8 + 4 * scalars(), int8 ? 1 : dim, factors.vector);
}

}  // namespace tf_ps::serving
