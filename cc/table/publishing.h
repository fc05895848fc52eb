// Which rows go into a serving export, and the marks that remember what serving has.
//
// An export is BeginExport, a Scan that asks Selects() of each row, and CommitExport once the files
// are safe. Until then only temporary marks change, so an export that fails loses nothing. Pushes
// may go on throughout. BeginExport and CommitExport leave sweeps, for Rows::FinishUpkeep.
#ifndef CC_TABLE_PUBLISHING_H_
#define CC_TABLE_PUBLISHING_H_

#include <vector>

#include "cc/table/table.h"

namespace tf_ps {

struct Selection {
  enum class Kind { kAll, kLive, kBase, kDelta };
  Kind kind = Kind::kAll;
  // A row is live if it has weights, reaches `min_score` and was seen within `max_unseen_days`.
  float min_score = -kInfinity;
  uint32_t max_unseen_days = ~0u;
  float min_delta_score = 0;  // for kDelta
  double min_show = 0;        // for kAll and kLive
};

// Forgets any earlier unfinished export, and returns the published keys that were since evicted.
std::vector<uint64_t> BeginExport(Table& table, ShardRange shards = {});

// For a delta, a published key that is no longer live is added to `withdrawn`.
bool Selects(const Selection& selection, const Settings& settings, Row& row,
             std::vector<uint64_t>& withdrawn);

void CommitExport(Table& table, ShardRange shards = {});

// The deletions that serving has yet to hear of, which a checkpoint keeps.
std::vector<uint64_t> PendingDeletions(const Table& table);
void AddPendingDeletions(Table& table, const uint64_t* keys, size_t count);

}  // namespace tf_ps

#endif  // CC_TABLE_PUBLISHING_H_
