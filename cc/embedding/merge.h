// Turns what a step found into one update: unscaled, summed by key, and clipped.
#ifndef CC_EMBEDDING_MERGE_H_
#define CC_EMBEDDING_MERGE_H_

#include <vector>

#include "cc/embedding/owned_update.h"

namespace tf_ps {

// The gradients and counts of some keys.
struct Contribution {
  size_t count = 0;
  const uint64_t* keys = nullptr;
  const float* gradients = nullptr;  // the last `width` of each `stride` floats
  size_t stride = 0;
  const float* counts = nullptr;
  const int32_t* slots = nullptr;  // may be null
  bool distinct = false;           // and free of padding, as a pull leaves them
  // The loss was a mean over this many examples. ShowAdagrad wants their sum.
  float examples = 1;
};

// Fills all of `update` but its header, and returns whether its gradients are finite.
bool Merge(const Settings& settings, const std::vector<Contribution>& parts, float loss_scale,
           OwnedUpdate& update);

}  // namespace tf_ps

#endif  // CC_EMBEDDING_MERGE_H_
