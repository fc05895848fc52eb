// Whole rows, in and out, as records of one size:
//
//   StoredHeader | wide updates, vector updates: uint32 | weights: float[width]
//   with_state:  | wide state | vector state
//   with_stamps: | wide stamp, vector stamp: double | the weights as of those stamps: float[width]
//
// `weights` have all decay so far. What a row has not earned is zeros. tf_ps/storage/records.py has
// the same layout.
#ifndef CC_TABLE_RECORDS_H_
#define CC_TABLE_RECORDS_H_

#include <string>

#include "cc/table/table.h"

namespace tf_ps {

// What follows a record's weights.
struct RecordFormat {
  bool with_state = false;
  bool with_stamps = false;  // so that the row goes on decaying to the same bits elsewhere
};

size_t RecordBytes(const Config& config, RecordFormat format);

// Call it with the row's shard locked.
void AppendRecord(const Table::View& table, Row& row, RecordFormat format, std::string& out);

constexpr uint64_t kEndOfScan = uint64_t{kShards} << 32;

// Calls `visit` for about `limit` rows from `cursor` towards `end`, with their shard locked, and
// returns the next cursor. From 0 to kEndOfScan it sees each key that stays in the table exactly
// once.
uint64_t Scan(Rows& rows, uint64_t cursor, uint64_t end, size_t limit,
              const std::function<void(Row&)>& visit);

// The records of those `keys` that have a row.
std::string ReadRecords(const Table& table, const uint64_t* keys, size_t count,
                        RecordFormat format);

enum class Write {
  kRestore,  // the row becomes the record, marks and all
  kMerge,    // the same, but the table's own serving copy is still to learn of it
  kAssign,   // only the weights are taken; counts stay
};

// Records without state get fresh state, and those without stamps decay from now on. Stamps are by
// a clock that is `behind` the table's. Throws, and changes nothing, if a record is malformed.
// Hold a Residency of their keys.
void WriteRecords(const Table::View& now, const char* records, size_t bytes, RecordFormat format,
                  Write mode, Halvings behind = {});

// WriteRecords for a client's request: within the memory limit, and then the table's budget. A
// restore evicts nothing, since on other servers than before a share may be over the budget.
void AcceptRecords(const Table::View& now, const char* records, size_t bytes, RecordFormat format,
                   Write mode);

// Returns how many of `keys` had a row.
uint64_t EraseKeys(Table& table, const uint64_t* keys, size_t count);

}  // namespace tf_ps

#endif  // CC_TABLE_RECORDS_H_
