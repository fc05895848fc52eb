#ifndef CC_TABLE_UPDATE_UPDATE_H_
#define CC_TABLE_UPDATE_UPDATE_H_

#include "cc/table/table.h"

namespace tf_ps {

// Applies the keys of `update` that are in `run`: counts them, admits them, and steps their
// weights, which first catch up with the decay's clock, `now`.
void UpdateRun(const Config& config, const Update& update, Halvings now, Run run);

}  // namespace tf_ps

#endif  // CC_TABLE_UPDATE_UPDATE_H_
