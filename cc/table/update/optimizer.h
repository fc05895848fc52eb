#ifndef CC_TABLE_UPDATE_OPTIMIZER_H_
#define CC_TABLE_UPDATE_OPTIMIZER_H_

#include <vector>

#include "cc/table/settings.h"

namespace tf_ps {

// One row's part in an update.
struct RowUpdate {
  float* weights;
  float* state;
  const float* gradient;
  float show;        // of this push
  uint32_t updates;  // of these weights, this one included
};

// An optimiser for rows of `width` weights.
class Optimizer {
 public:
  Optimizer(const OptimizerSettings& settings, size_t width);

  void InitializeState(float* state) const;
  void Apply(float learning_rate, const RowUpdate* rows, size_t count) const;

 private:
  float BiasCorrection(uint32_t updates) const;

  OptimizerSettings settings_;
  size_t width_;
  std::vector<float> bias_corrections_;  // Adam's, by update count: two pow() would cost a row more
};

}  // namespace tf_ps

#endif  // CC_TABLE_UPDATE_OPTIMIZER_H_
