// Moving the rows of one table into another, so that no pull sees some of them without the rest.
// Both tables have the same schema. `source` must be in `generation`, and is left empty in the
// next.
#ifndef CC_TABLE_SWAP_ROWS_H_
#define CC_TABLE_SWAP_ROWS_H_

#include "cc/table/table.h"

namespace tf_ps {

// Erases the source's pending deletions from `table`, and merges its rows. Pulls wait meanwhile.
// The table's decay catches up with the source's, and the merged rows read as they did there.
void MergeRows(Table& table, Table& source, uint64_t generation);

// The source's rows become the table's only ones, without a copy.
void SwapRows(Table& table, Table& source, uint64_t generation);

}  // namespace tf_ps

#endif  // CC_TABLE_SWAP_ROWS_H_
