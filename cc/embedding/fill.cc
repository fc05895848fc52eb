#include "cc/embedding/fill.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "cc/base/error.h"
#include "cc/base/parallel.h"
#include "cc/base/simd.h"

namespace tf_ps {
namespace {

constexpr size_t kValuesWorthSharing = 1 << 18;
constexpr size_t kPrefetchDistance = 16;  // ids between a row's prefetch and its use

// What the combiner multiplies a bag's sum by. A bag with nothing to divide by gives zeros.
float Normaliser(Combiner combiner, const Bags& bags, size_t start, size_t end) {
  if (combiner == Combiner::kSum || combiner == Combiner::kMax) return 1;
  float total = 0;
  for (size_t i = start; i < end; ++i) {
    const float weight = bags.index[i] < 0 ? 0 : bags.weights ? bags.weights[i] : 1;
    total += combiner == Combiner::kMean ? weight : weight * weight;
  }
  if (total == 0) return 0;
  return 1 / (combiner == Combiner::kMean ? total : std::sqrt(total));
}

// The hardware's own prefetch stops at every page, and so at nearly every line of activations.
void PrefetchBagAhead(const FillLayout& layout, const float* bag) {
  const float* ahead = bag + (layout.slots > 4 ? 2 : 20) * layout.line_stride();
  PrefetchLine(ahead);
  if (layout.dim > 17) PrefetchLine(ahead + 16);
  PrefetchLine(ahead + layout.dim - 1);
}

bool IsPlainGather(const Bags& bags) { return !bags.splits && bags.length == 1 && !bags.weights; }

void PrefetchRow(const Bags& bags, size_t i, const float* rows, size_t width) {
  if (i >= bags.ids) return;
  const float* row = rows + std::max(bags.index[i], 0) * width;
  PrefetchLine(row);
  if (width > 17) PrefetchLine(row + 16);
  PrefetchLine(row + width - 1);
}

void WriteCvm(float show, float click, float* out) {
  out[0] = std::log1p(show);
  out[1] = std::log1p(click) - out[0];
}

// Writes one bag's vector, and returns its wide value.
float PoolBag(const FillLayout& layout, const Bags& bags, size_t bag, const float* rows, size_t dim,
              float* __restrict out) {
  const size_t start = bags.Start(bag), end = bags.Start(bag + 1), width = layout.row_width();
  float show = 0, click = 0, wide = 0;
  // A sum of known width stays in registers.
  float local[32];
  float* const vector = out + 2 * layout.cvm;
  float* sum = dim <= 32 ? local : vector;
  std::fill_n(sum, dim, 0.0f);
  for (size_t i = start; i < end; ++i) {
    PrefetchRow(bags, i + kPrefetchDistance, rows, width);
    if (bags.index[i] < 0) continue;
    const float* row = rows + bags.index[i] * width;
    const float* weights = row + width - dim;
    const float weight = bags.weights ? bags.weights[i] : 1;
    if (layout.cvm) show += row[0], click += row[1];
    if (layout.wide) wide += weight * weights[-1];
    TF_PS_INDEPENDENT
    for (size_t j = 0; j < dim; ++j) sum[j] += weight * weights[j];
  }
  const float normaliser = Normaliser(layout.combiner, bags, start, end);
  TF_PS_INDEPENDENT
  for (size_t j = 0; j < dim; ++j) vector[j] = sum[j] * normaliser;
  if (layout.cvm) WriteCvm(show, click, out);
  return wide * normaliser;
}

// The greatest of each of a bag's weights, the wide one first, or zeros. NaN is greater than all.
void Maxima(const FillLayout& layout, const Bags& bags, size_t bag, const float* rows, float* out) {
  const size_t count = layout.wide + layout.dim;
  std::fill_n(out, count, 0.0f);
  bool is_first = true;
  for (size_t i = bags.Start(bag); i < bags.Start(bag + 1); ++i) {
    if (bags.index[i] < 0) continue;
    const float* weights = rows + (bags.index[i] + size_t{1}) * layout.row_width() - count;
    for (size_t j = 0; j < count; ++j) {
      if (is_first || weights[j] > out[j] || std::isnan(weights[j])) out[j] = weights[j];
    }
    is_first = false;
  }
}

// The counts are summed as for any other combiner, and the weights then replaced.
float PoolMaxima(std::vector<float>& maxima, const FillLayout& layout, const Bags& bags, size_t bag,
                 const float* rows, size_t dim, float* out) {
  if (layout.cvm) PoolBag(layout, bags, bag, rows, dim, out);
  Maxima(layout, bags, bag, rows, maxima.data());
  std::copy_n(&maxima[layout.wide], dim, out + 2 * layout.cvm);
  return layout.wide ? maxima[0] : 0;
}

void MaximaGradient(const FillLayout& layout, const Bags& bags, const float* rows,
                    const float* d_deep, const float* d_wide, float* d_rows) {
  const size_t count = layout.wide + layout.dim, width = layout.row_width();
  std::vector<float> maxima(count), ties(count);
  for (size_t bag = 0; bag < bags.count; ++bag) {
    const size_t line = bag / layout.slots;
    const float* d_vector = d_deep + line * layout.line_stride() +
                            bag % layout.slots * layout.bag_width() + 2 * layout.cvm;
    auto for_each_maximum = [&](auto visit) {
      for (size_t i = bags.Start(bag); i < bags.Start(bag + 1); ++i) {
        if (bags.index[i] < 0) continue;
        const size_t first = (bags.index[i] + size_t{1}) * width - count;
        for (size_t j = 0; j < count; ++j) {
          if (rows[first + j] == maxima[j]) visit(first + j, j);
        }
      }
    };
    Maxima(layout, bags, bag, rows, maxima.data());
    std::fill(ties.begin(), ties.end(), 0.0f);
    for_each_maximum([&](size_t, size_t j) { ++ties[j]; });
    for_each_maximum([&](size_t place, size_t j) {
      d_rows[place] += (layout.wide && j == 0 ? d_wide[layout.sums_wide ? line : bag]
                                              : d_vector[j - layout.wide]) /
                       ties[j];
    });
  }
}

float CopyRow(const FillLayout& layout, const Bags& bags, size_t i, const float* rows, size_t dim,
              float* __restrict out) {
  const size_t width = layout.row_width();
  PrefetchRow(bags, i + kPrefetchDistance, rows, width);
  if (bags.index[i] < 0) {
    std::fill_n(out, layout.bag_width(), 0.0f);
    return 0;
  }
  const float* row = rows + bags.index[i] * width;
  const float* weights = row + width - dim;
  if (layout.cvm) WriteCvm(row[0], row[1], std::exchange(out, out + 2));
  std::memcpy(out, weights, dim * sizeof(float));
  return layout.wide ? weights[-1] : 0;
}

// `fill_bag(layout, bags, bag, rows, dim, out)` writes a bag's vector, and returns its wide value.
template <class FillBag>
void FillLinesWith(const FillTask& task, size_t first, size_t end, FillBag fill_bag) {
  Vectorised(task.layout.dim, [&](size_t dim) {
    // Copies, which the stores to the output cannot alias.
    const auto [layout, bags, rows, extra, deep, wide] = task;
    for (size_t line = first; line < end; ++line) {
      float* out = deep + line * layout.line_stride();
      float wide_sum = 0;
      for (size_t bag = line * layout.slots; bag < (line + 1) * layout.slots; ++bag) {
        PrefetchBagAhead(layout, out);
        const float own = fill_bag(layout, bags, bag, rows, dim, out);
        wide_sum += own;
        if (layout.wide && !layout.sums_wide) wide[bag] = own;
        out += layout.bag_width();
      }
      if (layout.extra) std::copy_n(extra + line * layout.extra, layout.extra, out);
      if (layout.wide && layout.sums_wide) wide[line] = wide_sum;
    }
  });
}

// A loop for each kind of bag, since one for all would not keep its values in registers.
void FillLines(const FillTask& task, size_t first, size_t end) {
  if (IsPlainGather(task.bags)) {
    FillLinesWith(task, first, end, [](const auto&... given) { return CopyRow(given...); });
  } else if (task.layout.combiner != Combiner::kMax) {
    FillLinesWith(task, first, end, [](const auto&... given) { return PoolBag(given...); });
  } else {
    std::vector<float> maxima(task.layout.wide + task.layout.dim);
    FillLinesWith(task, first, end,
                  [&](const auto&... given) { return PoolMaxima(maxima, given...); });
  }
}

// Calls `visit(i, d_vector, d_wide, factor)` for each id that is not padding, in order.
template <class Visit>
void ForEachGradient(const FillLayout& layout, const Bags& bags, const float* d_deep,
                     const float* d_wide, Visit visit) {
  const bool plain = IsPlainGather(bags);
  for (size_t line = 0, bag = 0; bag < bags.count; ++line) {
    const float* d_vector = d_deep + line * layout.line_stride() + 2 * layout.cvm;
    for (size_t slot = 0; slot < layout.slots; ++slot, ++bag, d_vector += layout.bag_width()) {
      PrefetchBagAhead(layout, d_vector);
      const float d_line = layout.wide ? d_wide[layout.sums_wide ? line : bag] : 0;
      if (plain) {
        if (bags.index[bag] >= 0) visit(bag, d_vector, d_line, 1.0f);
        continue;
      }
      const size_t start = bags.Start(bag), end = bags.Start(bag + 1);
      const float normaliser = Normaliser(layout.combiner, bags, start, end);
      for (size_t i = start; i < end; ++i) {
        if (bags.index[i] >= 0) visit(i, d_vector, d_line, normaliser);
      }
    }
  }
}

// Writes every other float of `totals`. The sums are not floats, which would stop counting at 2^24.
void SumPerKey(const BagValues& given, size_t rows, float* totals) {
  const auto [bags, values] = given;
  bags.Check(rows);
  if (bags.count == 1) {
    // Padding is counted too, in the place before the rows, which spares a branch.
    std::vector<uint32_t> ids(1 + rows);
    for (size_t i = 0; i < bags.ids; ++i) ++ids[std::max(bags.index[i], -1) + 1];
    for (size_t row = 0; row < rows; ++row) totals[2 * row] = ids[1 + row] * double{values[0]};
    return;
  }
  std::vector<double> sums(rows);
  auto add = [&, index = bags.index](size_t i, float value) {
    if (index[i] >= 0) sums[index[i]] += value;
  };
  if (IsPlainGather(bags)) {
    for (size_t i = 0; i < bags.ids; ++i) add(i, values[i]);
  } else {
    for (size_t bag = 0; bag < bags.count; ++bag) {
      if (values[bag] == 0) continue;
      for (size_t i = bags.Start(bag), end = bags.Start(bag + 1); i < end; ++i) add(i, values[bag]);
    }
  }
  for (size_t row = 0; row < rows; ++row) totals[2 * row] = sums[row];
}

}  // namespace

void Bags::Check(size_t rows) const {
  bool ordered = Start(0) == 0 && Start(count) == ids;
  int32_t highest = -1;
  Vectorised([&] {
    int32_t top = -1;
    int64_t steps = 0;
    for (size_t i = 0; i < ids; ++i) top = std::max(top, index[i]);
    for (size_t bag = 0; splits && bag < count; ++bag) steps |= splits[bag + 1] < splits[bag];
    highest = top;
    ordered &= steps == 0;
  });
  Require(ordered, "the row splits must rise from 0 to the number of ids, ", ids);
  Require(highest < static_cast<int64_t>(rows), "index ", highest, " is not one of ", rows,
          " rows");
}

void Fill(const std::vector<FillTask>& tasks) {
  size_t values = 0;
  for (const FillTask& task : tasks) values += (task.bags.ids + task.bags.count) * task.layout.dim;
  const bool share = values >= kValuesWorthSharing;
  const size_t pieces = share ? 8 * ThreadCount() : 1;
  // By lines and not by features, which may lie side by side in one cache line.
  ParallelFor(pieces, share, [&](size_t piece) {
    for (const FillTask& task : tasks) {
      const size_t lines = task.bags.count / task.layout.slots;
      FillLines(task, lines * piece / pieces, lines * (piece + 1) / pieces);
    }
  });
}

void FillGradient(const FillLayout& given, const Bags& given_bags, const float* rows,
                  const float* d_deep, const float* d_wide, size_t row_count, float* d_rows) {
  FlushSubnormals flush;
  std::fill_n(d_rows, row_count * given.row_width(), 0.0f);
  if (given.combiner == Combiner::kMax) {
    return MaximaGradient(given, given_bags, rows, d_deep, d_wide, d_rows);
  }
  Vectorised(given.dim, [&](size_t dim) {
    const FillLayout layout = given;
    const Bags bags = given_bags;
    const size_t width = layout.row_width();
    float* const all = d_rows;
    ForEachGradient(layout, bags, d_deep, d_wide,
                    [&](size_t i, const float* d_vector, float d_line, float normaliser) {
                      PrefetchRow(bags, i + kPrefetchDistance, all, width);
                      const float factor = bags.weights ? normaliser * bags.weights[i] : normaliser;
                      float* sum = all + (bags.index[i] + size_t{1}) * width - dim;
                      if (layout.wide) sum[-1] += factor * d_line;
                      TF_PS_INDEPENDENT
                      for (size_t j = 0; j < dim; ++j) sum[j] += factor * d_vector[j];
                    });
  });
}

void WeightGradient(const FillLayout& layout, const Bags& bags, const float* rows,
                    const float* d_deep, const float* d_wide, float* d_weights) {
  std::fill_n(d_weights, bags.ids, 0.0f);
  const size_t width = layout.row_width();
  ForEachGradient(layout, bags, d_deep, d_wide,
                  [&](size_t i, const float* d_vector, float d_line, float normaliser) {
                    const float* vector = rows + (bags.index[i] + size_t{1}) * width - layout.dim;
                    float dot = layout.wide ? vector[-1] * d_line : 0;
                    for (size_t j = 0; j < layout.dim; ++j) dot += vector[j] * d_vector[j];
                    d_weights[i] = dot * normaliser;
                  });
  if (layout.combiner == Combiner::kSum) return;
  // A weight also moves its bag's normaliser.
  for (size_t bag = 0; bag < bags.count; ++bag) {
    const size_t start = bags.Start(bag), end = bags.Start(bag + 1);
    const float normaliser = Normaliser(layout.combiner, bags, start, end);
    float along = 0;
    for (size_t i = start; i < end; ++i)
      along += bags.index[i] < 0 ? 0 : bags.weights[i] * d_weights[i];
    for (size_t i = start; i < end; ++i) {
      if (bags.index[i] < 0) continue;
      const bool mean = layout.combiner == Combiner::kMean;
      d_weights[i] -= along * normaliser * (mean ? 1 : normaliser * bags.weights[i]);
    }
  }
}

void CountPerKey(const BagValues& shows, const BagValues& clicks, size_t rows, float* counts) {
  SumPerKey(shows, rows, counts);
  SumPerKey(clicks, rows, counts + 1);
}

}  // namespace tf_ps
