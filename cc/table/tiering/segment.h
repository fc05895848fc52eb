// Rows on disk. A segment is a run of rows of one shard and one size, in the order of their
// positions, so that a scan finds its rows side by side. It is written once.
//
//   each row: its stamps, if the table decayed by then | the row | CRC-32C
//
// A checksum also covers the segment's serial number and the row's place, so that neither zeros
// nor what another segment left there can pass for the row.
#ifndef CC_TABLE_TIERING_SEGMENT_H_
#define CC_TABLE_TIERING_SEGMENT_H_

#include "cc/base/buffer.h"
#include "cc/disk/extent_file.h"
#include "cc/table/rows/row.h"

namespace tf_ps {

constexpr size_t kMostRowsInSegment = 0xFFFF;

// As snapshots hold it.
struct SegmentFacts {
  uint64_t file_id, offset, serial;
  uint64_t passes;  // how many of its shard's passes its rows have had
  uint32_t number;  // in its shard
  uint32_t rows, is_full, stamp_bytes;
};

// The rows of a segment that an eviction takes.
struct Verdict {
  struct Doomed {
    uint64_t key;
    double show, click;
    int32_t slot;
    uint32_t place;
  };

  bool Takes(uint32_t place) const { return place < by_place.size() && by_place[place]; }

  std::vector<Doomed> rows;
  std::vector<bool> by_place;
};

// Its extent is freed with it.
struct Segment : SegmentFacts {
  Segment(const SegmentFacts& facts, std::shared_ptr<ExtentFile> file, const RowLayout& layout)
      : SegmentFacts(facts),
        file(std::move(file)),
        stride(stamp_bytes + layout.BytesOf(is_full) + sizeof(uint32_t)) {}
  Segment(const Segment&) = delete;
  ~Segment() { file->Free(offset, bytes()); }

  // `rows` have `facts.stamp_bytes` before them. Throws if the disk is full.
  static std::shared_ptr<Segment> Write(SegmentFacts facts, std::shared_ptr<ExtentFile> file,
                                        const RowLayout& layout, const std::vector<Row*>& rows);

  size_t bytes() const { return rows * stride; }

  const std::shared_ptr<ExtentFile> file;
  const size_t stride;

  // Under its shard's lock.
  uint32_t live_rows = 0;
  bool is_damaged = false;
  Verdict verdict;  // of the eviction under way
};

using SegmentPtr = std::shared_ptr<Segment>;

struct ColdRef {
  SegmentPtr segment;
  uint32_t position;
  uint32_t place;  // in the segment
};

// Rows as they were written, read all at once. It needs no lock.
class ColdBatch {
 public:
  // `reads` counts the requests to the disk.
  ColdBatch(std::vector<ColdRef> refs, const RowLayout& layout, std::atomic<uint64_t>& reads);

  size_t size() const { return refs.size(); }
  // Null if it is damaged. It has stamps before it, which are zero if none were written.
  Row* row(size_t i) { return is_whole_[i] ? RowAt(i) : nullptr; }
  [[noreturn]] void FailForDamage(size_t i) const;

  std::vector<ColdRef> refs;

 private:
  Row* RowAt(size_t i) { return reinterpret_cast<Row*>(&bytes_[i * stride_ + stamp_bytes_]); }

  size_t stamp_bytes_, stride_;
  Buffer<char> bytes_;
  std::vector<bool> is_whole_;
};

}  // namespace tf_ps

#endif  // CC_TABLE_TIERING_SEGMENT_H_
