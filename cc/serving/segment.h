#ifndef CC_SERVING_SEGMENT_H_
#define CC_SERVING_SEGMENT_H_

#include <memory_resource>
#include <vector>

#include "cc/serving/row_format.h"

namespace tf_ps::serving {

using Bytes = std::pmr::vector<char>;

// It counts towards the server's --max-memory.
std::pmr::memory_resource* Memory();

// Rows of one shard, packed in the order of their places, that never change.
class Segment {
 public:
  // `rows` are in any order, and of a repeated place the last counts. Their weights are those at
  // the decay's clock `halvings`.
  static Segment Of(const RowFormat& format, const Bytes& rows, Halvings halvings,
                    bool keep_deleted);
  // The rows of `newer`, and those of `older` that it lacks.
  static Segment Merged(const RowFormat& format, const Segment& older, const Segment& newer,
                        bool keep_deleted);

  const void* BucketOf(uint64_t place) const { return &starts_[Bucket(place)]; }
  const char* FirstCandidate(uint64_t place) const { return rows_.data() + starts_[Bucket(place)]; }
  const char* Find(const RowFormat& format, uint64_t place) const;

  Halvings halvings() const { return halvings_; }
  size_t bytes() const { return rows_.size() + starts_.size() * sizeof starts_[0]; }

 private:
  // Copies `rows`, which are in order. Those of `older` are decayed up to `halvings`.
  Segment(const RowFormat& format, const std::vector<const char*>& rows, Halvings halvings,
          const Segment* older);

  size_t Bucket(uint64_t place) const { return (place >> 24) * (starts_.size() - 1) >> 32; }
  bool Holds(const char* row) const;

  Halvings halvings_;
  Bytes rows_{Memory()};
  std::pmr::vector<uint32_t> starts_{Memory()};  // of each bucket's rows, and their end
};

}  // namespace tf_ps::serving

#endif  // CC_SERVING_SEGMENT_H_
