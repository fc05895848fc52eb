#include "cc/net/bundle_messages.h"

namespace tf_ps {
namespace {

namespace request {
enum : uint32_t { kPushes = 1, kPulls };
}
namespace response {
enum : uint32_t { kOutcomes = 1, kReceipt };
}
namespace outcome {
enum : uint32_t { kCode = 1, kMessage, kResponse };
}
// The rest of the largest message is for the errors.
constexpr size_t kMostPulledBytes = 60 << 20;

// The status that a Pull on its own would end with.
Status StatusOf(const Error& error) {
  const bool kept = error.code() == Code::kInvalidArgument || error.code() == Code::kUnavailable;
  return {int(kept ? error.code() : Code::kFailedPrecondition), error.what()};
}

Outcome ReadOutcome(std::string_view message) {
  Outcome read;
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == outcome::kCode) read.status.code = reader.Varint();
    if (reader.field() == outcome::kMessage) read.status.message = reader.Bytes();
    if (reader.field() == outcome::kResponse) read.response = reader.Bytes();
  }
  return read;
}

}  // namespace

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
    if (reader.field() == response::kReceipt) return reader.Bytes();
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

void BundleResponse::Add(const ReceivedPull& pull, const Table& table) {
  try {
    const size_t size = pull.ResponseSize(table);
    Require(pulled_bytes_ + size <= kMostPulledBytes, "the pulls of a bundle may ask for ",
            kMostPulledBytes, " bytes of rows; split it");
    pulled_bytes_ += size;
    items_.push_back({{}, &pull, &table, size});
  } catch (const Error& error) {
    Add(StatusOf(error));
  }
}

// Calls `fill(index, room)` for each pull that is to be read, unless it only measures.
template <class Fill>
size_t BundleResponse::LayOut(char* out, Fill fill) const {
  protobuf::Writer writer(out);
  writer.String(response::kReceipt, lsn_);
  for (size_t index = 0; index < items_.size(); ++index) {
    const Item& item = items_[index];
    auto write = [&](char* room) {
      protobuf::Writer inner(room);
      if (item.status.code) {
        inner.Varint(outcome::kCode, item.status.code);
        inner.String(outcome::kMessage, item.status.message);
      } else if (item.pull) {
        if (char* rows = inner.Payload(outcome::kResponse, item.size, kPaddingField)) {
          fill(index, rows);
        }
      }
      return inner.size();
    };
    if (char* room = writer.Payload(response::kOutcomes, write(nullptr), kPaddingField)) {
      write(room);
    }
  }
  return writer.size();
}

size_t BundleResponse::size() const {
  return LayOut(nullptr, [](size_t, char*) {});
}

bool BundleResponse::Write(char* out) {
  bool whole = true;
  LayOut(out, [&](size_t index, char* room) {
    Item& item = items_[index];
    try {
      item.pull->Respond(*item.table, servers_, room);
    } catch (const Error& error) {
      item.status = StatusOf(error);
      whole = false;
    }
  });
  return whole;
}

}  // namespace tf_ps
