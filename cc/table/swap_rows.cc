#include "cc/table/swap_rows.h"

#include "cc/table/memory_limit.h"
#include "cc/table/publishing.h"
#include "cc/table/records.h"
#include "cc/table/tiering/residency.h"

namespace tf_ps {
namespace {

constexpr size_t kBlockBytes = 4 << 20;

Table::View Matching(const Table& table, const Table& source, uint64_t generation) {
  const Table::View from = source.ViewOf(generation, false);
  const RowLayout layout = table.view(true).config->layout;
  Require(&table != &source && std::memcmp(&layout, &from.config->layout, sizeof layout) == 0,
          "table '", table.name(), "' can merge rows only from another table of its schema");
  return from;
}

void WriteAll(const Table::View& from, const Table::View& to) {
  const Halvings halvings = from.rows->halvings();
  to.rows->AdvanceClockTo(halvings);
  const Halvings behind = to.rows->halvings() - halvings;
  const RecordFormat format{false, bool(halvings)};
  const size_t stride = RecordBytes(*from.config, format);
  std::string block;
  for (uint64_t cursor = 0; cursor < kEndOfScan; block.clear()) {
    cursor = Scan(*from.rows, cursor, kEndOfScan, kBlockBytes / stride + 1,
                  [&](Row& row) { AppendRecord(from, row, format, block); });
    Residency residency(*to.rows, block.data(), block.size() / stride, stride,
                        Residency::Use::kMerge);
    WriteRecords(to, block.data(), block.size(), format, Write::kMerge, behind);
    residency.End();
  }
}

}  // namespace

void MergeRows(Table& table, Table& source, uint64_t generation) {
  const Table::View from = Matching(table, source, generation), to = table.view();
  const std::vector<uint64_t> deletions = PendingDeletions(source);
  if (from.rows->halvings()) CheckRoomForStamps(to);
  source.Reset(generation + 1, false);

  const auto held = table.HoldPulls();
  try {
    EraseKeys(table, deletions.data(), deletions.size());
    WriteAll(from, to);
  } catch (const Error& error) {
    throw Error(Code::kResourceExhausted, error.what());  // whatever the cause, it is half made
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
