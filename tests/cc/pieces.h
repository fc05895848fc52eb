#ifndef TESTS_CC_PIECES_H_
#define TESTS_CC_PIECES_H_

#include <doctest/doctest.h>

#include "cc/table/retention.h"
#include "cc/table/shard_snapshot.h"

namespace tf_ps {

// While it lives, a small table's upkeep takes many pieces, as a large one's does.
class RowsInPiece {
 public:
  explicit RowsInPiece(size_t rows) : before_(Shard::rows_in_piece.exchange(rows)) {}
  ~RowsInPiece() { Shard::rows_in_piece = before_; }

 private:
  const size_t before_;
};

// The test that calls it runs once for each.
inline RowsInPiece EachSizeOfPiece() {
  size_t rows = Shard::rows_in_piece;
  SUBCASE("at once") {}
  SUBCASE("in pieces") { rows = 2; }
  return RowsInPiece(rows);
}

inline std::string NextPiece(ShardSnapshot& snapshot, size_t bytes = ~size_t{0}) {
  std::string piece;
  snapshot.NextPiece(bytes, [&](size_t size) { return piece.assign(size, '?').data(); });
  return piece;
}

inline uint64_t Shrink(Table& table, bool ages = false) {
  BeginShrink(table, {}, ages, true);
  return FinishShrink(table, {});
}

inline Stats MeasureSettled(const Table& table) {
  table.view().rows->FinishUpkeep();
  return Measure(table, false);
}

}  // namespace tf_ps

#endif  // TESTS_CC_PIECES_H_
