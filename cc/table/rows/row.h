// The bytes of a row.
//
//   short: header | counts | wide update count | wide weight | its state
//   full:  the same | vector | its state | its update count
//
// A part that the schema does not need takes no room. Once a table decays, each row has its stamps
// just before its header; see dense_decay.h.
#ifndef CC_TABLE_ROWS_ROW_H_
#define CC_TABLE_ROWS_ROW_H_

#include <cstring>
#include <utility>

#include "cc/table/settings.h"

namespace tf_ps {

// What a key has earned. Checkpoints hold these numbers.
enum class Stage : uint8_t { kCounted = 0, kWide = 1, kFull = 2, kFree = 0xFF };

// The first three are stored in checkpoints. The next three last for one export.
enum Mark : uint8_t {
  kPublished = 1,  // serving has this key
  kChanged = 2,    // since it was last published
  kRewritten = 4,  // by assign or copy: the next delta takes it whatever its delta score
  kStoredMarks = 7,
  kExported = 8,
  kUntouched = 16,  // since it was exported
  kWithdrawn = 32,
  kExportMarks = 56,
  // With tiering, two bits count a row's recent uses. They are no part of its value.
  kOneUse = 64,
  kUses = 192,
};

#pragma pack(push, 4)
struct Row {
  uint64_t key;
  int32_t slot;
  uint16_t unseen_days;
  Stage stage;
  uint8_t marks;

  template <class T>
  T* At(size_t offset) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(this) + offset);
  }
};

struct Counts {
  double show = 0, click = 0;  // a float would stop counting at 2^24
  float delta_score = 0;
};

// The two as records and snapshots hold them, whether or not the table keeps counts.
struct StoredHeader {
  uint64_t key;
  Counts counts;
  int32_t slot;
  uint16_t unseen_days;
  Stage stage;
  uint8_t marks;
};
#pragma pack(pop)
static_assert(sizeof(Row) == 16 && sizeof(StoredHeader) == 36);

// Only of a table that has them.
inline Counts& CountsIn(Row& row) { return *row.At<Counts>(sizeof(Row)); }

inline Counts CountsOf(const Row& row, bool has_counts) {
  return has_counts ? CountsIn(const_cast<Row&>(row)) : Counts();
}

inline StoredHeader HeaderOf(const Row& row, bool has_counts) {
  return {row.key, CountsOf(row, has_counts), row.slot, row.unseen_days, row.stage, row.marks};
}

inline StoredHeader HeaderAt(const char* bytes) {
  StoredHeader header;
  std::memcpy(&header, bytes, sizeof header);
  return header;
}

inline void SetHeader(Row& row, bool has_counts, const StoredHeader& header) {
  row = {header.key, header.slot, header.unseen_days, header.stage, header.marks};
  if (has_counts) CountsIn(row) = header.counts;
}

struct RowLayout {
  explicit RowLayout(const Settings& s)
      : wide_state_width(s.wide_optimizer.StateWidth(s.wide)),
        vector_state_width(s.optimizer.StateWidth(s.dim)),
        stamp_bytes(8 * (1 + s.wide)),
        header_bytes(sizeof(Row) + s.counts * sizeof(Counts)) {
    constexpr auto kAdam = OptimizerSettings::Kind::kAdam;
    size_t end = header_bytes;
    auto take = [&](size_t bytes) { return std::exchange(end, end + (bytes + 3) / 4 * 4); };
    // Two counts, because a vector that is admitted late starts its bias correction then.
    if (s.wide && s.wide_optimizer.kind == kAdam) wide_updates = take(4);
    wide = take(4 * s.wide);
    wide_state = take(4 * wide_state_width);
    short_bytes = end;
    vector = take(VectorBytes(s.precision, s.dim));
    vector_state = take(4 * vector_state_width);
    if (s.optimizer.kind == kAdam) vector_updates = take(4);
    full_bytes = end;
  }

  bool has_counts() const { return header_bytes > sizeof(Row); }
  size_t BytesOf(bool full) const { return full ? full_bytes : short_bytes; }

  size_t wide_state_width, vector_state_width, stamp_bytes, header_bytes;
  size_t wide_updates = 0, vector_updates = 0;  // offsets, or 0 where there is no count
  size_t wide, wide_state, vector, vector_state;
  size_t short_bytes, full_bytes;
};

}  // namespace tf_ps

#endif  // CC_TABLE_ROWS_ROW_H_
