#ifndef CC_SERVER_WAL_REDO_H_
#define CC_SERVER_WAL_REDO_H_

#include <string_view>

#include "cc/server/hosted_tables.h"

namespace tf_ps {

// Makes a journaled change again, as far as native code can: a Push, and any entry's evictions.
// tf_ps/server/wal/replay.py makes the other calls before it comes here.
void Redo(const HostedTables& tables, uint64_t position, std::string_view entry,
          std::string_view payload);

}  // namespace tf_ps

#endif  // CC_SERVER_WAL_REDO_H_
