#include "cc/table/swap_rows.h"

#include "cc/table/memory_limit.h"
#include "cc/table/publishing.h"
#include "cc/table/records.h"

namespace tf_ps {
namespace {

constexpr size_t kBlockBytes = 4 << 20;

Table::View Matching(const Table& table, const Table& source, uint64_t generation) {
  const Table::View from = source.ViewOf(generation, false);
  const RowLayout layout = table.view(true).rules->layout;
  Require(&table != &source && std::memcmp(&layout, &from.rules->layout, sizeof layout) == 0,
          "table '", table.name(), "' can take rows only from another table of its schema");
  return from;
}

}  // namespace

void MergeRows(Table& table, Table& source, uint64_t generation) {
  const Table::View from = Matching(table, source, generation), to = table.view();
  const std::vector<uint64_t> deletions = PendingDeletions(source);
  const Halvings halvings = from.rows->halvings();
  if (halvings) CheckRoomForStamps(to);
  source.Reset(generation + 1, false);

  const auto held = table.HoldPulls();
  EraseKeys(table, deletions.data(), deletions.size());
  to.rows->AdvanceClockTo(halvings);
  const Halvings behind = to.rows->halvings() - halvings;
  const RecordFormat format{false, bool(halvings)};
  const size_t limit = kBlockBytes / RecordBytes(*from.rules, format) + 1;
  std::string block;
  for (uint64_t cursor = 0; cursor < kEndOfScan; block.clear()) {
    cursor = Scan(*from.rows, cursor, kEndOfScan, limit,
                  [&](Row& row) { AppendRecord(from, row, format, block); });
    WriteRecords(to, block.data(), block.size(), format, Write::kMerge, behind);
  }
}

void SwapRows(Table& table, Table& source, uint64_t generation) {
  const Table::View from = Matching(table, source, generation);
  if (generation <= table.view(true).rows->generation) {
    Fail(Code::kAborted, "table '", table.name(), "' was cleared or loaded in the meantime");
  }
  source.Reset(generation + 1, false);
  table.Adopt(from.rows);
}

}  // namespace tf_ps
