// The dot products and the logistic loss of a batch's decisions, straight from the pulled rows.
// Nothing of size decisions x dim is ever made. No result depends on the number of threads.
#ifndef CC_WORD2VEC_LOGISTIC_LOSS_H_
#define CC_WORD2VEC_LOGISTIC_LOSS_H_

#include "cc/embedding/fill.h"

namespace tf_ps::word2vec {

struct LogisticBatch {
  Bags decisions;       // a bag for each example; no padding
  const float* inputs;  // examples x dim
  size_t dim, row_count;
  bool has_bias;  // a row is then the bias and `dim` weights

  size_t row_width() const { return has_bias + dim; }
  // Throws unless the bags are in order and every decision has a row.
  void Check() const;
};

struct LogisticTerms {
  const float* rows;
  const bool* answers;   // for each decision
  const float* offsets;  // for each row, added to its logit; may be null
  float limit;           // logits are clipped to it, and their gradient passes through
};

// Writes each example's summed loss, the loss's slope in each decision's logit, and the gradient of
// each example's loss for its input, which is nearly free while the rows are in the cache.
void LogisticLoss(const LogisticBatch& batch, const LogisticTerms& terms, float* losses,
                  float* slopes, float* d_inputs);

void LogisticRowGradient(const LogisticBatch& batch, const float* slopes, const float* d_losses,
                         float* d_rows);

}  // namespace tf_ps::word2vec

#endif  // CC_WORD2VEC_LOGISTIC_LOSS_H_
