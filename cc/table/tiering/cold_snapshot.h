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

// The cold rows as they are when this is made, under their shard's lock. It copies their index in
// pieces, under that lock too, and then needs it no more. Marks must not change until then.
class ColdSnapshot {
 public:
  explicit ColdSnapshot(ColdRows& cold);
  ColdSnapshot(const ColdSnapshot&) = delete;

  // Call it until it returns false, or else Abandon. It copies about so many entries.
  bool CopyIndex(size_t entries);
  void Abandon() { cold_.snapshot_ = nullptr; }
  // An entry that is about to be erased is copied ahead of its turn.
  void Preserve(ColdIndex::Entry entry, uint8_t marks);

  bool done() const { return next_ == entries_.size(); }
  // Use one of these two to its end. Each gives about `bytes`.
  std::string NextPiece(size_t bytes, Pins& pins);
  void NextRows(size_t bytes, const std::function<void(Row&)>& visit);

  // Adds a piece to rows that began empty. Throws if it is malformed.
  static void Read(ColdRows& cold, std::string_view piece, Pins& pins);

 private:
  ColdRows& cold_;
  const RowLayout layout_;
  Tier& tier_;
  const std::vector<SegmentPtr> segments_;
  const std::vector<Pass> passes_;
  const Totals totals_;
  Buffer<ColdIndex::Entry> entries_;
  Buffer<uint8_t> marks_;
  std::vector<uint32_t> in_disk_order_;
  uint64_t next_position_ = 0;  // of the index, to copy
  size_t copied_ = 0, next_ = 0;
};

}  // namespace tf_ps

#endif  // CC_TABLE_TIERING_COLD_SNAPSHOT_H_
