#include "cc/server/wal/redo.h"

#include "cc/server/wal/journal_entry.h"

namespace tf_ps {

void Redo(const HostedTables& tables, uint64_t position, std::string_view entry,
          std::string_view payload) {
  const EntryFields fields(entry);
  if (!fields.is_push && fields.evictions.empty()) return;
  const std::shared_ptr<Table> table = tables.Get(fields.table_id);
  Require(table != nullptr, "change ", position, " is of a table that is not there.");
  table->view(true).rows->replaying = position;
  if (fields.is_push) ReceivedPush(payload).Apply(*table, tables.servers());
  for (const Eviction& eviction : fields.evictions) Evict(table->view(true), eviction);
}

}  // namespace tf_ps
