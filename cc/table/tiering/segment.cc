#include "cc/table/tiering/segment.h"

#include "cc/base/crc32c.h"
#include "cc/base/error.h"
#include "cc/base/hash.h"
#include "cc/disk/batch_read.h"

namespace tf_ps {
namespace {

uint32_t ChecksumOf(const char* row, size_t stride, uint64_t serial, uint32_t place) {
  // Never zero, which is what a row that cannot be read has.
  return std::max(Crc32c({row, stride - sizeof(uint32_t)}, Mix(serial + place)), 1u);
}

}  // namespace

SegmentPtr Segment::Write(SegmentFacts facts, std::shared_ptr<ExtentFile> file,
                          const RowLayout& layout, const std::vector<Row*>& rows) {
  const size_t size = facts.stamp_bytes + layout.BytesOf(facts.is_full);
  const size_t stride = size + sizeof(uint32_t);
  Buffer<char> bytes(rows.size() * stride);
  for (uint32_t place = 0; place < rows.size(); ++place) {
    char* out = &bytes[place * stride];
    std::memcpy(out, rows[place]->At<char>(0) - facts.stamp_bytes, size);
    // A row that is only counted has not written this room, which may hold a removed row's bytes.
    if (rows[place]->stage == Stage::kCounted) {
      const size_t used = facts.stamp_bytes + layout.header_bytes;
      std::memset(out + used, 0, size - used);
    }
    const uint32_t checksum = ChecksumOf(out, stride, facts.serial, place);
    std::memcpy(out + size, &checksum, sizeof checksum);
  }
  facts.file_id = file->id(), facts.offset = file->Write(ViewOf(bytes)), facts.rows = rows.size();
  return std::make_shared<Segment>(facts, std::move(file), layout);
}

ColdBatch::ColdBatch(std::vector<ColdRef> wanted, const RowLayout& layout,
                     std::atomic<uint64_t>& reads)
    : refs(std::move(wanted)),
      stamp_bytes_(layout.stamp_bytes),
      stride_(layout.stamp_bytes + layout.full_bytes + sizeof(uint32_t)),
      bytes_(refs.size() * stride_),
      is_whole_(refs.size()) {
  auto start_of = [&](size_t i) { return RowAt(i)->At<char>(0) - refs[i].segment->stamp_bytes; };
  std::vector<Span> spans;
  spans.reserve(size());
  const ExtentFile* file = nullptr;
  for (size_t i = 0, descriptor = 0; i < size(); ++i) {
    const Segment& segment = *refs[i].segment;
    if (file != segment.file.get()) descriptor = (file = segment.file.get())->reader();
    if (!segment.stamp_bytes) std::memset(&bytes_[i * stride_], 0, stamp_bytes_);
    const uint64_t offset = segment.offset + refs[i].place * segment.stride;
    spans.push_back({int(descriptor), offset, segment.stride, start_of(i)});
  }
  reads += ReadAll(std::move(spans));
  for (size_t i = 0; i < size(); ++i) {
    const Segment& segment = *refs[i].segment;
    uint32_t checksum;
    std::memcpy(&checksum, start_of(i) + segment.stride - sizeof checksum, sizeof checksum);
    is_whole_[i] =
        checksum == ChecksumOf(start_of(i), segment.stride, segment.serial, refs[i].place);
  }
}

void ColdBatch::FailForDamage(size_t i) const {
  const Segment& segment = *refs[i].segment;
  Fail(Code::kFailedPrecondition, "the segment at byte ", segment.offset, " of ",
       segment.file->path(), " is damaged: its row ", refs[i].place,
       " cannot be read, or fails its checksum. Load a checkpoint to mend the table.");
}

}  // namespace tf_ps
