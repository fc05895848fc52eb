// A shard's cold rows in a snapshot. In the server's own directory it names their segments, and
// copies only the index:
//
//   counts of passes, segments, slots and entries here, and of all entries: uint64
//   show, click: double | Pass[] | SegmentFacts[] | (slot, rows: int64)[] | entries: uint64[] |
//   marks
//
// Pieces after the first have only entries. For another machine, the rows themselves are read.
#ifndef CC_TABLE_TIERING_COLD_SNAPSHOT_H_
#define CC_TABLE_TIERING_COLD_SNAPSHOT_H_

#include "cc/table/tiering/cold_rows.h"

namespace tf_ps {

// Keeps the segments that a snapshot names as they are. For one thread.
class Pins {
 public:
  Pins() = default;
  Pins(const Pins&) = delete;
  // Without Release, the snapshot still counts, so nothing in their files may change any more.
  ~Pins() { ForEachFile(&ExtentFile::Freeze); }

  void Add(const SegmentPtr& segment);
  void Sync() { ForEachFile(&ExtentFile::Sync); }
  // When a snapshot has been read to its end.
  void EndClaims() { ForEachFile(&ExtentFile::EndClaims); }
  void Release();
  // Of the segments that nothing else needs. It may be called beside Release.
  uint64_t dead_bytes();

 private:
  void ForEachFile(void (ExtentFile::*method)()) {
    for (const auto& file : files_) (*file.*method)();
  }

  std::mutex mutex_;
  std::vector<SegmentPtr> segments_;
  std::vector<std::shared_ptr<ExtentFile>> files_;
};

// The cold rows as they are when this is made, under their shard's lock. It then needs none.
class ColdSnapshot {
 public:
  explicit ColdSnapshot(ColdRows& cold);

  bool done() const { return next_ == entries_.size(); }
  // Use one of these two to its end. Each gives about `bytes`.
  std::string NextPiece(size_t bytes, Pins& pins);
  void NextRows(size_t bytes, const std::function<void(Row&)>& visit);

  // Adds a piece to rows that began empty. Throws if it is malformed.
  static void Read(ColdRows& cold, std::string_view piece, Pins& pins);

 private:
  const RowLayout layout_;
  Tier& tier_;
  const std::vector<SegmentPtr> segments_;
  const std::vector<Pass> passes_;
  const Totals totals_;
  Buffer<ColdIndex::Entry> entries_;
  Buffer<uint8_t> marks_;
  std::vector<uint32_t> in_disk_order_;
  size_t next_ = 0;
};

}  // namespace tf_ps

#endif  // CC_TABLE_TIERING_COLD_SNAPSHOT_H_
