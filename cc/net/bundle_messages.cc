#include "cc/net/bundle_messages.h"

#include "cc/base/parallel.h"

namespace tf_ps {
namespace {

namespace request {
enum : uint32_t { kPushes = 1, kPulls };
}
namespace response {
enum : uint32_t { kOutcomes = 1, kLsn };
}
namespace outcome {
enum : uint32_t { kCode = 1, kMessage, kResponse, kReason };
}
// The rest of the largest message is for the errors.
constexpr size_t kMostPulledBytes = 60 << 20;
constexpr size_t kBytesWorthSharing = 256 << 10;

void WriteFailure(protobuf::Writer& writer, const Status& status) {
  writer.Varint(outcome::kCode, status.code);
  writer.String(outcome::kMessage, status.message);
  writer.Varint(outcome::kReason, int(status.reason));
}

}  // namespace

Outcome ReadOutcome(std::string_view message) {
  Outcome read;
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == outcome::kCode) read.status.code = reader.Varint();
    if (reader.field() == outcome::kMessage) read.status.message = reader.Bytes();
    if (reader.field() == outcome::kReason) read.status.reason = Reason(reader.Varint());
    if (reader.field() == outcome::kResponse) read.response = reader.Bytes();
  }
  return read;
}

Buffer<char> OutcomeOfFailure(const Status& status) {
  return CopyOf(protobuf::Encode([&](protobuf::Writer& writer) { WriteFailure(writer, status); }));
}

char* AddToBundle(protobuf::Writer& writer, bool is_push, size_t size) {
  return writer.Payload(is_push ? request::kPushes : request::kPulls, size, kPaddingField);
}

std::vector<Outcome> ReadBundleResponse(std::string_view message, size_t count) {
  std::vector<Outcome> outcomes;
  outcomes.reserve(count);
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == response::kOutcomes) outcomes.push_back(ReadOutcome(reader.Bytes()));
  }
  Require(outcomes.size() == count, "expected ", count, " outcomes, got ", outcomes.size());
  return outcomes;
}

std::string_view ReadBundleLsn(std::string_view message) {
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == response::kLsn) return reader.Bytes();
  }
  return {};
}

ReceivedBundle::ReceivedBundle(std::string_view message) {
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == request::kPushes) pushes.push_back(reader.Bytes());
    if (reader.field() == request::kPulls) pulls.push_back(reader.Bytes());
    Require(pushes.size() + pulls.size() <= kMostInBundle, "a bundle may hold ", kMostInBundle,
            " pushes and pulls; split it");
  }
}

void BundleResponse::Add(const ReceivedPull& pull, std::shared_ptr<const RowSource> table) {
  size_t size = 0;
  const Status status = Attempt([&] {
    size = pull.ResponseSize(*table);
    Require(pulled_bytes_ + size <= kMostPulledBytes, "the pulls of a bundle may ask for ",
            kMostPulledBytes, " bytes of rows; split it");
  });
  if (!status.ok()) return Add(status);
  pulled_bytes_ += size;
  items_.push_back({{}, &pull, std::move(table), size});
}

// Writes all but the pulls' responses, and notes the room for those. Without `out`, it measures.
size_t BundleResponse::LayOut(char* out) {
  protobuf::Writer writer(out);
  writer.String(response::kLsn, lsn_);
  for (Item& item : items_) {
    auto write = [&](char* room) {
      protobuf::Writer inner(room);
      item.room = nullptr;
      if (!item.status.ok()) {
        WriteFailure(inner, item.status);
      } else if (item.pull) {
        item.room = inner.Payload(outcome::kResponse, item.size, kPaddingField);
      }
      return inner.size();
    };
    if (char* room = writer.Payload(response::kOutcomes, write(nullptr), kPaddingField)) {
      write(room);
    }
  }
  return writer.size();
}

Buffer<char> BundleResponse::Write() {
  std::vector<size_t> sizes;
  for (const Item& item : items_) sizes.push_back(item.size);
  Buffer<char> message;
  // A pull that fails changes the layout, so the others are then read again.
  for (std::atomic<bool> is_whole = false; !is_whole;) {
    message.resize(LayOut(nullptr));
    LayOut(message.data());
    is_whole = true;
    ParallelForTasks(sizes, kBytesWorthSharing, [&](size_t i) {
      Item& item = items_[i];
      if (!item.room) return;
      item.status = Attempt([&] { item.pull->Respond(*item.table, servers_, item.room); });
      if (!item.status.ok()) is_whole = false;
    });
  }
  return message;
}

}  // namespace tf_ps
