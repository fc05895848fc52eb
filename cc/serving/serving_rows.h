#ifndef CC_SERVING_SERVING_ROWS_H_
#define CC_SERVING_SERVING_ROWS_H_

#include <array>

#include "cc/serving/segment.h"
#include "cc/table/table.h"

namespace tf_ps::serving {

// One release of a table, with only what prediction needs. It never changes, so it needs no lock,
// and a request that holds it sees that release alone.
//
// A release that follows another shares most of its memory. Each shard is a large segment and a
// small one of the changes since; once that has grown, the two are merged.
class ServingRows : public RowSource {
 public:
  class Builder;

  size_t width() const override { return format_.width(); }
  uint64_t Pull(const uint64_t* keys, size_t count, PullOptions options, float* out) const override;

  // With what it shares.
  size_t bytes() const;

 private:
  static constexpr size_t kShardCount = 256;

  struct Layer {
    std::shared_ptr<const Segment> segment;
    DecayFactors factors;
  };
  struct Shard {
    Layer changes, rest;  // the first may be null
  };

  explicit ServingRows(const RowFormat& format) : format_(format) {}

  const RowFormat format_;
  std::array<Shard, kShardCount> shards_;
};

// Not thread-safe. After a call has thrown, it is of no more use.
class ServingRows::Builder {
 public:
  // `parent` may be null. `halvings` is the decay's clock in this release.
  Builder(const RowFormat& format, std::shared_ptr<const ServingRows> parent, Halvings halvings);

  const RowFormat& format() const { return format_; }

  // `values` are [count, format.value_count()]. Null or zeros delete. A key's last mention counts.
  void Add(const uint64_t* keys, size_t count, const float* values);
  std::shared_ptr<const ServingRows> Finish();

 private:
  Shard Build(size_t number) const;

  const RowFormat format_;
  const std::shared_ptr<const ServingRows> parent_;
  const Halvings halvings_;
  std::vector<Bytes> added_;
};

}  // namespace tf_ps::serving

#endif  // CC_SERVING_SERVING_ROWS_H_
