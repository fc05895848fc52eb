// From the rows of a batch's distinct keys to the model's activations, and back.
#ifndef CC_EMBEDDING_FILL_H_
#define CC_EMBEDDING_FILL_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tf_ps {

enum class Combiner { kSum, kMean, kSqrtn, kMax };

// The ids of a batch, grouped into bags that are each pooled to one vector. Unpooled ids are bags
// of one.
struct Bags {
  const int32_t* index = nullptr;  // for each id, its row or kPadding
  const float* weights = nullptr;  // for each id; may be null
  size_t ids = 0;
  size_t count = 0;
  const int64_t* splits = nullptr;  // count + 1 offsets, or null if each bag has `length` ids
  size_t length = 1;

  size_t Start(size_t bag) const { return splits ? splits[bag] : bag * length; }
  // Throws unless the offsets are in order and every index is below `rows`.
  void Check(size_t rows) const;
};

struct FillLayout {
  // A row is [show, click] if `has_counts`, the wide weight if `wide`, and `dim` weights.
  bool has_counts = false, wide = false;
  size_t dim = 0;
  Combiner combiner = Combiner::kSum;
  // A bag's output is ln(show+1), ln(click+1) - ln(show+1) if `cvm`, and the pooled vector.
  bool cvm = false;
  // A line of the deep output is `slots` bags and `extra` further columns. The wide output has
  // the sum over those bags, or else a value for each.
  size_t slots = 1, extra = 0;
  bool sums_wide = true;
  // The floats from one line to the next, if the output is wider than this feature.
  size_t stride = 0;

  size_t row_width() const { return 2 * has_counts + wide + dim; }
  size_t bag_width() const { return 2 * cvm + dim; }
  size_t line_width() const { return slots * bag_width() + extra; }
  size_t line_stride() const { return stride ? stride : line_width(); }
};

// One feature's activations. `wide` is written only if the layout has a wide weight.
struct FillTask {
  FillLayout layout;
  Bags bags;
  const float *rows, *extra;
  float *deep, *wide;
};

void Fill(const std::vector<FillTask>& tasks);

// The gradient for `row_count` rows. Counts are constants, so theirs is zero. Each sum runs in the
// order of the ids, whatever the number of threads. Ids that share a maximum share its gradient.
void FillGradient(const FillLayout& layout, const Bags& bags, const float* rows,
                  const float* d_deep, const float* d_wide, size_t row_count, float* d_rows);

// The gradient for `bags.weights`.
void WeightGradient(const FillLayout& layout, const Bags& bags, const float* rows,
                    const float* d_deep, const float* d_wide, float* d_weights);

// A value for each bag, which all of its ids have.
struct BagValues {
  Bags bags;
  const float* values = nullptr;
};

// Writes the sums of the shows and of the clicks of each row's ids, `[rows, 2]`. Checks the bags.
void CountPerKey(const BagValues& shows, const BagValues& clicks, size_t rows, float* counts);

}  // namespace tf_ps

#endif  // CC_EMBEDDING_FILL_H_
