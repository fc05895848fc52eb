#include "cc/serving/segment.h"

#include "cc/base/error.h"
#include "cc/base/page_pool.h"
#include "cc/table/memory_limit.h"

namespace tf_ps::serving {
namespace {

constexpr size_t kRowsPerBucket = 2;

std::vector<const char*> Listed(const RowFormat& format, const Bytes& rows) {
  std::vector<const char*> listed;
  for (size_t at = 0; at < rows.size(); at += format.BytesOf(&rows[at]))
    listed.push_back(&rows[at]);
  return listed;
}

bool ComesBefore(const char* a, const char* b) { return PlaceOf(a) < PlaceOf(b); }

// Of the rows of one place, the first stays.
void KeepNewest(std::vector<const char*>& rows, bool keep_deleted) {
  auto is_same = [](const char* a, const char* b) { return PlaceOf(a) == PlaceOf(b); };
  auto is_void = [&](const char* row) { return !keep_deleted && KindOf(row) == Kind::kDeleted; };
  rows.erase(std::remove_if(rows.begin(), std::unique(rows.begin(), rows.end(), is_same), is_void),
             rows.end());
}

}  // namespace

std::pmr::memory_resource* Memory() {
  static auto* pool = new PagePool(0);  // never destroyed: TensorFlow's threads may outlive main()
  return pool;
}

Segment Segment::Of(const RowFormat& format, const Bytes& rows, Halvings halvings,
                    bool keep_deleted) {
  std::vector<const char*> listed = Listed(format, rows);
  std::reverse(listed.begin(), listed.end());
  std::stable_sort(listed.begin(), listed.end(), ComesBefore);
  KeepNewest(listed, keep_deleted);
  return Segment(format, listed, halvings, nullptr);
}

Segment Segment::Merged(const RowFormat& format, const Segment& older, const Segment& newer,
                        bool keep_deleted) {
  const auto first = Listed(format, newer.rows_), second = Listed(format, older.rows_);
  std::vector<const char*> both(first.size() + second.size());
  std::merge(first.begin(), first.end(), second.begin(), second.end(), both.begin(), ComesBefore);
  KeepNewest(both, keep_deleted);
  return Segment(format, both, newer.halvings_, &older);
}

Segment::Segment(const RowFormat& format, const std::vector<const char*>& rows, Halvings halvings,
                 const Segment* older)
    : halvings_(halvings) {
  size_t bytes = 0;
  for (const char* row : rows) bytes += format.BytesOf(row);
  if (bytes > UINT32_MAX) {
    Fail(Code::kFailedPrecondition, "one table's serving rows take more than 1 TiB on a server.");
  }
  CheckRoom(bytes);
  rows_.resize(bytes);
  starts_.resize(rows.size() / kRowsPerBucket + 2, bytes);
  const Halvings owed = older ? halvings - older->halvings_ : Halvings{};
  const DecayFactors factors(owed, format.wide);
  size_t at = 0, bucket = 0;
  for (const char* row : rows) {
    while (bucket <= Bucket(PlaceOf(row))) starts_[bucket++] = at;
    std::memcpy(&rows_[at], row, format.BytesOf(row));
    if (owed && older->Holds(row)) format.Decay(&rows_[at], factors);
    at += format.BytesOf(row);
  }
}

bool Segment::Holds(const char* row) const {
  return uintptr_t(row) - uintptr_t(rows_.data()) < rows_.size();
}

const char* Segment::Find(const RowFormat& format, uint64_t place) const {
  const char* const end = rows_.data() + starts_[Bucket(place) + 1];
  for (const char* row = FirstCandidate(place); row != end; row += format.BytesOf(row)) {
    if (PlaceOf(row) == place) return row;
  }
  return nullptr;
}

}  // namespace tf_ps::serving
