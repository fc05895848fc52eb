#include "cc/serving/serving_rows.h"

#include "cc/table/memory_limit.h"

namespace tf_ps::serving {
namespace {

struct Address {
  Address() = default;
  // Mixed twice, since the keys of one server have the top bits of Mix(key) in common.
  explicit Address(uint64_t key) : hash(Mix(Mix(key))) {}

  size_t shard() const { return hash >> 56; }
  uint64_t place() const { return hash << 8 >> 8; }

  uint64_t hash;
};

}  // namespace

uint64_t ServingRows::Pull(const uint64_t* keys, size_t count, PullOptions options,
                           float* out) const {
  Require(!options.training, "serving rows cannot be trained");
  Require(format_.counts || !options.with_counts, "these serving rows have no shows and clicks");
  constexpr size_t kGroup = 16;  // keys whose cache misses overlap
  const size_t counts = 2 * options.with_counts;
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t size = std::min(kGroup, count - first);
    Address addresses[kGroup];
    for (size_t i = 0; i < size; ++i) {
      const Address address = addresses[i] = Address(keys[first + i]);
      PrefetchLine(shards_[address.shard()].rest.segment->BucketOf(address.place()));
    }
    for (size_t i = 0; i < size; ++i) {
      PrefetchLine(
          shards_[addresses[i].shard()].rest.segment->FirstCandidate(addresses[i].place()));
    }
    for (size_t i = 0; i < size; ++i, out += counts + width()) {
      const auto& [changes, rest] = shards_[addresses[i].shard()];
      const uint64_t place = addresses[i].place();
      const char* changed = changes.segment ? changes.segment->Find(format_, place) : nullptr;
      format_.Read(changed ? changed : rest.segment->Find(format_, place), counts, out);
      (changed ? changes : rest).factors.Apply(out + counts, format_.wide, format_.dim);
    }
  }
  return 0;
}

size_t ServingRows::bytes() const {
  size_t bytes = 0;
  for (const auto& [changes, rest] : shards_) {
    bytes += rest.segment->bytes() + (changes.segment ? changes.segment->bytes() : 0);
  }
  return bytes;
}

ServingRows::Builder::Builder(const RowFormat& format, std::shared_ptr<const ServingRows> parent,
                              Halvings halvings)
    : format_(format), parent_(std::move(parent)), halvings_(halvings) {
  auto fields = [](const RowFormat& of) { return std::tie(of.dim, of.wide, of.counts, of.int8); };
  Require(!parent_ || fields(parent_->format_) == fields(format),
          "these serving rows have another format than those that they follow");
  CheckHalvings(halvings, "serving rows");
  for (size_t i = 0; i < kShardCount; ++i) added_.emplace_back(Memory());
}

void ServingRows::Builder::Add(const uint64_t* keys, size_t count, const float* values) {
  const size_t stride = format_.value_count();
  CheckRoom(count * format_.BytesOf(values ? Kind::kFull : Kind::kDeleted));
  for (size_t i = 0; i < count; ++i) {
    const float* own = values ? values + i * stride : nullptr;
    auto is_finite = [](float value) { return std::isfinite(value); };
    Require(!own || std::all_of(own, own + stride, is_finite), "the row of key ", keys[i],
            " is not finite");
    const Address address(keys[i]);
    const Kind kind = own ? format_.KindFor(own) : Kind::kDeleted;
    Bytes& rows = added_[address.shard()];
    const size_t at = rows.size(), end = at + format_.BytesOf(kind);
    if (end > rows.capacity()) rows.reserve(end + end / 4);  // doubling would waste too much
    rows.resize(end);
    format_.Write(address.place(), kind, own, &rows[at]);
  }
}

ServingRows::Shard ServingRows::Builder::Build(size_t number) const {
  auto layer = [](Segment made) { return Layer{std::make_shared<Segment>(std::move(made)), {}}; };
  if (!parent_) return {{}, layer(Segment::Of(format_, added_[number], halvings_, false))};
  const Shard& before = parent_->shards_[number];
  if (added_[number].empty()) return before;
  Segment added = Segment::Of(format_, added_[number], halvings_, true);
  const Layer changes =
      layer(before.changes.segment ? Segment::Merged(format_, *before.changes.segment, added, true)
                                   : std::move(added));
  // From a 16th to an 8th, so that the shards are not all copied in the same release.
  const double allowed = (1 + double(number) / kShardCount) / 16;
  const Segment& rest = *before.rest.segment;
  if (changes.segment->bytes() < allowed * rest.bytes()) return {changes, before.rest};
  return {{}, layer(Segment::Merged(format_, rest, *changes.segment, false))};
}

std::shared_ptr<const ServingRows> ServingRows::Builder::Finish() {
  const std::shared_ptr<ServingRows> rows(new ServingRows(format_));
  for (size_t i = 0; i < kShardCount; ++i) {
    Shard& shard = rows->shards_[i] = Build(i);
    added_[i] = Bytes(Memory());
    for (Layer* layer : {&shard.changes, &shard.rest}) {
      if (layer->segment) layer->factors = {halvings_ - layer->segment->halvings(), format_.wide};
    }
  }
  return rows;
}

}  // namespace tf_ps::serving
