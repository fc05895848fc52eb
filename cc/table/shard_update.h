#ifndef CC_TABLE_SHARD_UPDATE_H_
#define CC_TABLE_SHARD_UPDATE_H_

#include "cc/table/table.h"

namespace tf_ps {

// Applies the keys of `update` that `probes` name: counts them, admits them, and steps their
// weights, which first catch up with the decay's clock, `now`.
void UpdateShard(const Rules& rules, const Update& update, Halvings now, Shard& shard,
                 const Probe* probes, size_t count);

}  // namespace tf_ps

#endif  // CC_TABLE_SHARD_UPDATE_H_
