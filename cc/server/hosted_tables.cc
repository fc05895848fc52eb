#include "cc/server/hosted_tables.h"

namespace tf_ps {

void HostedTables::SetPlace(uint32_t index, uint32_t servers) {
  index_ = index;
  servers_ = servers;
}

void HostedTables::Add(uint64_t id, std::shared_ptr<Table> table) {
  std::lock_guard lock(mutex_);
  tables_[id] = std::move(table);
}

void HostedTables::Drop(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto freed_without_the_lock = tables_.extract(id);
  lock.unlock();
}

void HostedTables::AddServingRows(uint64_t id, std::shared_ptr<const RowSource> rows) {
  std::lock_guard lock(mutex_);
  serving_rows_.emplace(id, std::move(rows));
}

void HostedTables::DropServingRows(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto freed_without_the_lock = serving_rows_.extract(id);
  lock.unlock();
}

std::shared_ptr<const RowSource> HostedTables::FindToPull(const Envelope& envelope) const {
  std::unique_lock lock(mutex_);
  // A table first, so that serving rows of its id cannot stand in for it.
  if (!tables_.count(envelope.table_id) && envelope.server == index_) {
    const auto found = serving_rows_.find(envelope.table_id);
    if (found != serving_rows_.end()) return found->second;
  }
  lock.unlock();
  return Find(envelope);
}

std::shared_ptr<Table> HostedTables::Get(uint64_t id) const {
  std::lock_guard lock(mutex_);
  const auto found = tables_.find(id);
  return found == tables_.end() ? nullptr : found->second;
}

std::shared_ptr<Table> HostedTables::Find(const Envelope& envelope) const {
  const std::shared_ptr<Table> table = Get(envelope.table_id);
  if (table && envelope.server == index_) return table;
  if (table) {
    Fail(Code::kFailedPrecondition, "This is server ", index_.load(), " of its cluster, not ",
         envelope.server, ".");
  }
  const std::string& name = envelope.table_name;
  if (servers_ == 0) {
    Fail(Code::kFailedPrecondition, "This server has no table '", name,
         "'. It was restarted or replaced without its --data-dir, and its rows are gone.");
  }
  Fail(Code::kFailedPrecondition, "Table '", name,
       "' is unknown here: it was dropped, or never made.");
}

}  // namespace tf_ps
