#include "cc/word2vec/logistic_loss.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cc/base/buffer.h"
#include "cc/base/error.h"
#include "cc/base/simd.h"
#include "cc/word2vec/pieces.h"

namespace tf_ps::word2vec {
namespace {

constexpr size_t kLanes = 8;
constexpr size_t kPrefetchDistance = 12;  // decisions between a row's prefetch and its use

// Spelled out, because compilers do not keep a whole row's sums in registers by themselves.
using Lanes = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

const Lanes* AsLanes(const float* values) { return reinterpret_cast<const Lanes*>(values); }

// As Vectorised(dim, body), for the widths that word vectors have.
template <class Body>
void WithDim(size_t dim, const Body& body) {
  if (dim == 64) return Vectorised([&] { body(64); });
  if (dim == 128) return Vectorised([&] { body(128); });
  Vectorised([&] { body(dim); });
}

float Dot(const float* a, const float* b, size_t dim) {
  Lanes even = {}, odd = {};
  size_t i = 0;
  for (; i + 2 * kLanes <= dim; i += 2 * kLanes) {
    even += AsLanes(a + i)[0] * AsLanes(b + i)[0];
    odd += AsLanes(a + i)[1] * AsLanes(b + i)[1];
  }
  if (i + kLanes <= dim) even += *AsLanes(a + i) * *AsLanes(b + i), i += kLanes;
  even += odd;
  using Half = float __attribute__((vector_size(2 * kLanes)));
  const Half half =
      Half{even[0], even[1], even[2], even[3]} + Half{even[4], even[5], even[6], even[7]};
  const Half pairs = half + Half{half[2], half[3], half[2], half[3]};
  float sum = pairs[0] + pairs[1];
  for (; i < dim; ++i) sum += a[i] * b[i];
  return sum;
}

struct Term {
  const float* vector;
  float factor;
};

// Sums whole blocks of columns from `column` on, and returns the first column that is left.
template <size_t kRegisters, class TermAt>
size_t SumColumns(size_t first, size_t end, TermAt term_at, size_t column, size_t dim, float* out) {
  for (; column + kRegisters * kLanes <= dim; column += kRegisters * kLanes) {
    Lanes sums[kRegisters];
    _Pragma("GCC unroll 8") for (size_t r = 0; r < kRegisters; ++r) sums[r] = Lanes{};
    for (size_t i = first; i < end; ++i) {
      const Term term = term_at(i);
      _Pragma("GCC unroll 8") for (size_t r = 0; r < kRegisters; ++r) {
        sums[r] += term.factor * AsLanes(term.vector + column)[r];
      }
    }
    _Pragma("GCC unroll 8") for (size_t r = 0; r < kRegisters; ++r) {
      reinterpret_cast<Lanes*>(out + column)[r] = sums[r];
    }
  }
  return column;
}

// out = the sum of factor * vector over the terms from `first` to `end`.
template <class TermAt>
void WeightedSum(size_t first, size_t end, TermAt term_at, size_t dim, float* out) {
  size_t column = SumColumns<8>(first, end, term_at, 0, dim, out);
  column = SumColumns<4>(first, end, term_at, column, dim, out);
  column = SumColumns<1>(first, end, term_at, column, dim, out);
  for (; column < dim; ++column) {
    float sum = 0;
    for (size_t i = first; i < end; ++i) sum += term_at(i).factor * term_at(i).vector[column];
    out[column] = sum;
  }
}

// The C library's exp and log1p do not vectorise. These are good to a few units in the last place.

// e^-x for x >= 0, as a power of two times a short series. NaN stays NaN.
float ExpOfMinus(float x) {
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  x = x > 87 ? 87 : x;
  const float rounded = x * 1.44269504f + kRounder, halvings = rounded - kRounder;
  const float r = (halvings * kLn2High - x) + halvings * kLn2Low;
  float series = 1 / 5040.f;
  for (const float c : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f}) {
    series = series * r + c;
  }
  return series * BitCast<float>((127 - BitCast<uint32_t>(rounded)) << 23);
}

// ln(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)).
float Log1p(float x) {
  const float s = x / (2 + x), square = s * s;
  float series = 1 / 13.f;
  for (const float c : {1 / 11.f, 1 / 9.f, 1 / 7.f, 1 / 5.f, 1 / 3.f, 1.f}) {
    series = series * square + c;
  }
  return 2 * s * series;
}

// Replaces logits with their slopes.
void Logistic(size_t count, const bool* answers, float limit, float* __restrict values,
              float* __restrict losses) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(answers);
  for (size_t i = 0; i < count; ++i) {
    const float sign = 1 - 2 * bytes[i];
    float error = sign * values[i];
    error = error > limit ? limit : error;
    error = error < -limit ? -limit : error;
    const float tail = ExpOfMinus(std::fabs(error));
    losses[i] = (error > 0 ? error : 0) + Log1p(tail);
    values[i] = sign * (error > 0 ? 1 : tail) / (1 + tail);
  }
}

}  // namespace

void LogisticBatch::Check() const {
  decisions.Check(row_count);
  int32_t signs = 0;
  for (size_t i = 0; i < decisions.ids; ++i) signs |= decisions.index[i];
  Require(signs >= 0, "a class is the table's padding id. Make the table with padding_id=None");
  Require(std::max(decisions.ids, decisions.count) < size_t{1} << 31,
          "a batch has too many decisions; split it");
}

void LogisticLoss(const LogisticBatch& given, const LogisticTerms& given_terms, float* losses,
                  float* slopes, float* d_inputs) {
  InPieces(given.decisions.count, given.decisions.ids, [&](size_t first, size_t last) {
    std::vector<float> each_loss;
    WithDim(given.dim, [&](size_t dim) {
      // Copies, which the stores to the outputs cannot alias.
      const LogisticBatch batch = given;
      const LogisticTerms terms = given_terms;
      const Bags& bags = batch.decisions;
      const size_t width = batch.has_bias + dim;
      auto weights = [&](size_t i) { return terms.rows + bags.index[i] * width + batch.has_bias; };
      // A few examples at a time: enough for long vector loops, and their rows stay in the cache.
      for (size_t group = first, group_end; group < last; group = group_end) {
        const size_t start = bags.Start(group);
        for (group_end = group; group_end < last && bags.Start(group_end) < start + 48;) {
          const float* input = batch.inputs + group_end * dim;
          const size_t begin = bags.Start(group_end), end = bags.Start(++group_end);
          for (size_t i = begin; i < end; ++i) {
            if (i + kPrefetchDistance < bags.ids)
              PrefetchBytes(weights(i + kPrefetchDistance), dim * sizeof(float));
            float logit = Dot(input, weights(i), dim);
            if (batch.has_bias) logit += weights(i)[-1];
            if (terms.offsets) logit += terms.offsets[bags.index[i]];
            slopes[i] = logit;
          }
        }
        const size_t count = bags.Start(group_end) - start;
        if (each_loss.size() < count) each_loss.resize(count);
        Logistic(count, terms.answers + start, terms.limit, slopes + start, each_loss.data());
        for (size_t example = group; example < group_end; ++example) {
          const size_t begin = bags.Start(example), end = bags.Start(example + 1);
          const float* own = each_loss.data() + (begin - start);
          losses[example] = std::accumulate(own, own + (end - begin), 0.0f);
          auto term = [&](size_t i) { return Term{weights(i), slopes[i]}; };
          WeightedSum(begin, end, term, dim, d_inputs + example * dim);
        }
      }
    });
  });
}

void LogisticRowGradient(const LogisticBatch& batch, const float* slopes, const float* d_losses,
                         float* d_rows) {
  // Sorted by row, each sum is made in registers and written once, and threads share no row.
  struct Use {
    uint32_t example;
    float factor;
  };
  const Bags& bags = batch.decisions;
  std::vector<uint32_t> starts(batch.row_count + 2);
  for (size_t i = 0; i < bags.ids; ++i) ++starts[bags.index[i] + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  Buffer<Use> uses(bags.ids);
  for (uint32_t example = 0; example < bags.count; ++example) {
    const float d_loss = d_losses[example];
    for (size_t i = bags.Start(example), end = bags.Start(example + 1); i < end; ++i) {
      uses[starts[bags.index[i] + 1]++] = {example, slopes[i] * d_loss};
    }
  }

  // Pieces of equal work, since a few rows have most of the uses.
  auto row_at = [&](size_t use) -> size_t {
    if (use > bags.ids) return batch.row_count;
    return std::lower_bound(starts.begin(), starts.end() - 2, use) - starts.begin();
  };
  InPieces(bags.ids + 1, bags.ids, [&](size_t first_use, size_t end_use) {
    WithDim(batch.dim, [&, inputs = batch.inputs, all = uses.data()](size_t dim) {
      const size_t bias = batch.has_bias;
      auto term = [&](size_t i) { return Term{inputs + all[i].example * dim, all[i].factor}; };
      for (size_t row = row_at(first_use), end = row_at(end_use); row < end; ++row) {
        float* out = d_rows + row * (bias + dim);
        WeightedSum(starts[row], starts[row + 1], term, dim, out + bias);
        if (!bias) continue;
        out[0] = std::accumulate(all + starts[row], all + starts[row + 1], 0.0f,
                                 [](float sum, Use use) { return sum + use.factor; });
      }
    });
  });
}

}  // namespace tf_ps::word2vec
