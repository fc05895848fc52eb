#ifndef CC_OPS_PARSE_OUTPUTS_H_
#define CC_OPS_PARSE_OUTPUTS_H_

#include <algorithm>
#include <vector>

#include "cc/ops/kernel.h"

namespace tf_ps::ops {

// A parser knows the size of its output only when it has finished.
template <class T>
void CopyToOutput(Call& call, int index, const std::vector<T>& values) {
  std::copy(values.begin(), values.end(), call.Output<T>(index, {int64_t(values.size())}).data);
}

}  // namespace tf_ps::ops

#endif  // CC_OPS_PARSE_OUTPUTS_H_
