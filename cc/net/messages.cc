#include "cc/net/messages.h"

#include <list>

#include "cc/base/meters.h"
#include "cc/embedding/merge.h"
#include "cc/net/protobuf.h"

namespace tf_ps {
namespace {

namespace request {
enum : uint32_t { kTableId = 1, kTableName, kServer, kSession, kSequence, kSettled, kKeys };
enum : uint32_t { kTraining = 8, kWithCounts, kUncommitted };
enum : uint32_t { kGradients = 8, kCounts, kSlots, kGeneration, kStep, kRate, kWideRate };
enum : uint32_t { kReplica = 16, kHalvings, kWideHalvings };
}  // namespace request
namespace part {
enum : uint32_t { kGroup = 1, kStep, kRank, kSize, kPiece, kMore, kSkipped };
}
namespace response {
enum : uint32_t { kRows = 1, kGeneration, kHeld };
}
constexpr size_t kLargestResponse = 64 << 20;

template <class T>
void WriteColumn(protobuf::Writer& writer, uint32_t field, const T* values, size_t width,
                 const Piece& piece) {
  if (!values) return;
  const size_t bytes = width * sizeof(T);
  char* out = writer.Payload(field, piece.count * bytes, kPaddingField);
  if (!out || piece.count == 0) return;
  if (piece.positions.empty()) {
    std::memcpy(out, values + piece.first * width, piece.count * bytes);
  }
  for (const uint32_t position : piece.positions) {
    std::memcpy(std::exchange(out, out + bytes), values + position * width, bytes);
  }
}

void WriteEnvelope(protobuf::Writer& writer, const Envelope& envelope) {
  writer.Fixed64(request::kTableId, envelope.table_id);
  writer.String(request::kTableName, envelope.table_name);
  writer.Varint(request::kServer, envelope.server);
  writer.Fixed64(request::kSession, envelope.session);
  writer.Varint(request::kSequence, envelope.sequence);
  writer.Varint(request::kSettled, envelope.settled);
}

void ReadEnvelopeField(const protobuf::Reader& reader, Envelope& envelope, std::string_view& keys) {
  if (reader.field() == request::kTableId) envelope.table_id = reader.Fixed64();
  if (reader.field() == request::kTableName) envelope.table_name = reader.Bytes().substr(0, 512);
  if (reader.field() == request::kServer) envelope.server = reader.Varint();
  if (reader.field() == request::kSession) envelope.session = reader.Fixed64();
  if (reader.field() == request::kSequence) envelope.sequence = reader.Varint();
  if (reader.field() == request::kSettled) envelope.settled = reader.Varint();
  if (reader.field() == request::kKeys) keys = reader.Bytes();
}

void WriteReplica(protobuf::Writer& outer, const ReplicaPart& replica) {
  char bytes[64];
  protobuf::Writer writer(bytes);
  writer.Fixed64(part::kGroup, replica.group);
  writer.Varint(part::kStep, replica.step);
  writer.Varint(part::kRank, replica.rank);
  writer.Varint(part::kSize, replica.size);
  writer.Varint(part::kPiece, replica.piece);
  writer.Varint(part::kMore, replica.more);
  writer.Varint(part::kSkipped, replica.skipped);
  outer.String(request::kReplica, {bytes, writer.size()});
}

ReplicaPart ReadReplica(std::string_view message) {
  ReplicaPart replica;
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == part::kGroup) replica.group = reader.Fixed64();
    if (reader.field() == part::kStep) replica.step = reader.Varint();
    if (reader.field() == part::kRank) replica.rank = reader.Varint();
    if (reader.field() == part::kSize) replica.size = reader.Varint();
    if (reader.field() == part::kPiece) replica.piece = reader.Varint();
    if (reader.field() == part::kMore) replica.more = reader.Varint();
    if (reader.field() == part::kSkipped) replica.skipped = reader.Varint();
  }
  return replica;
}

// A payload of exactly `count` values. Another client's may not be aligned, and is then copied.
template <class T>
class Column {
 public:
  Column(std::string_view bytes, size_t count, const char* name) {
    Require(bytes.size() == count * sizeof(T), "`", name, "` has ", bytes.size(),
            " bytes, where the keys and the table's width need ", count * sizeof(T));
    if (count == 0) return;
    if (reinterpret_cast<uintptr_t>(bytes.data()) % alignof(T) == 0) {
      data = reinterpret_cast<const T*>(bytes.data());
      return;
    }
    copy_.resize(count);
    data = static_cast<T*>(std::memcpy(copy_.data(), bytes.data(), bytes.size()));
  }

  const T* data = nullptr;

 private:
  Buffer<T> copy_;
};

}  // namespace

size_t WritePullRequest(const Envelope& envelope, PullOptions options, const uint64_t* keys,
                        const Piece& piece, char* out) {
  protobuf::Writer writer(out);
  WriteEnvelope(writer, envelope);
  writer.Varint(request::kTraining, options.training);
  writer.Varint(request::kWithCounts, options.with_counts);
  writer.Varint(request::kUncommitted, options.uncommitted);
  WriteColumn(writer, request::kKeys, keys, 1, piece);
  return writer.size();
}

size_t WritePushRequest(const Envelope& envelope, const Update& update, size_t width,
                        const Piece& piece, char* out, const ReplicaPart& replica) {
  protobuf::Writer writer(out);
  WriteEnvelope(writer, envelope);
  if (replica.size > 1) WriteReplica(writer, replica);
  writer.Varint(request::kGeneration, update.header.generation);
  writer.Varint(request::kStep, update.header.step);
  writer.Float(request::kRate, update.header.learning_rate);
  writer.Float(request::kWideRate, update.header.wide_learning_rate);
  if (update.header.halvings) {
    writer.Float(request::kHalvings, update.header.halvings.vector);
    writer.Float(request::kWideHalvings, update.header.halvings.wide);
  }
  WriteColumn(writer, request::kKeys, update.keys, 1, piece);
  WriteColumn(writer, request::kGradients, update.gradients, width, piece);
  WriteColumn(writer, request::kCounts, update.counts, 2, piece);
  WriteColumn(writer, request::kSlots, update.slots, 1, piece);
  return writer.size();
}

PullResult ReadPullResponse(std::string_view message, size_t width, const Piece& piece,
                            float* rows) {
  std::string_view payload;
  PullResult result;
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == response::kRows) payload = reader.Bytes();
    if (reader.field() == response::kGeneration) result.generation = reader.Fixed64();
    if (reader.field() == response::kHeld) result.held = reader.Fixed64();
  }
  const size_t bytes = width * sizeof(float);
  if (payload.size() != piece.count * bytes) {
    Fail(Code::kInternal, "expected ", piece.count * bytes, " bytes of rows, got ", payload.size());
  }
  const char* in = payload.data();
  if (piece.positions.empty()) std::memcpy(rows + piece.first * width, in, payload.size());
  for (const uint32_t position : piece.positions) {
    std::memcpy(rows + position * width, std::exchange(in, in + bytes), bytes);
  }
  return result;
}

void ReceivedRequest::CheckRouting(const uint64_t* keys, size_t count, uint32_t servers) const {
  for (size_t i = 0; servers > 1 && i < count; ++i) {
    Require(ServerOf(keys[i], servers) == envelope.server, "key ", keys[i],
            " does not belong on server ", envelope.server, " of ", servers);
  }
}

ReceivedPull::ReceivedPull(std::string_view message) : received_(Nanoseconds()) {
  for (protobuf::Reader reader(message); reader.Next();) {
    ReadEnvelopeField(reader, envelope, keys_);
    if (reader.field() == request::kTraining) options_.training = reader.Varint();
    if (reader.field() == request::kWithCounts) options_.with_counts = reader.Varint();
    if (reader.field() == request::kUncommitted) options_.uncommitted = reader.Varint();
  }
}

size_t ReceivedPull::RowBytes(const RowSource& table) const {
  return keys_.size() / 8 * (table.width() + 2 * options_.with_counts) * sizeof(float);
}

size_t ReceivedPull::ResponseSize(const RowSource& table) const {
  Require(RowBytes(table) <= kLargestResponse, "a pull may ask for ", kLargestResponse,
          " bytes of rows, not ", RowBytes(table), "; split it");
  protobuf::Writer writer(nullptr);
  writer.Payload(response::kRows, RowBytes(table), kPaddingField);
  writer.Fixed64(response::kGeneration, 0);
  writer.Fixed64(response::kHeld, 0);
  return writer.size();
}

void ReceivedPull::Respond(const RowSource& table, uint32_t servers, char* out) const {
  const int64_t held = envelope.sequence > envelope.settled ? Nanoseconds() - received_ : 0;
  const size_t count = keys_.size() / 8;
  const Column<uint64_t> keys(keys_, count, "keys");
  CheckRouting(keys.data, count, servers);
  protobuf::Writer writer(out);
  auto* rows =
      reinterpret_cast<float*>(writer.Payload(response::kRows, RowBytes(table), kPaddingField));
  writer.Fixed64(response::kGeneration, table.Pull(keys.data, count, options_, rows));
  writer.Fixed64(response::kHeld, held);
}

ReceivedPush::ReceivedPush(std::string_view message) : message(message) {
  for (protobuf::Reader reader(message); reader.Next();) {
    ReadEnvelopeField(reader, envelope, keys_);
    if (reader.field() == request::kGradients) gradients_ = reader.Bytes();
    if (reader.field() == request::kCounts) counts_ = reader.Bytes();
    if (reader.field() == request::kSlots) slots_ = reader.Bytes();
    if (reader.field() == request::kGeneration) header_.generation = reader.Varint();
    if (reader.field() == request::kStep) header_.step = reader.Varint();
    if (reader.field() == request::kRate) header_.learning_rate = reader.Float();
    if (reader.field() == request::kWideRate) header_.wide_learning_rate = reader.Float();
    if (reader.field() == request::kHalvings) header_.halvings.vector = reader.Float();
    if (reader.field() == request::kWideHalvings) header_.halvings.wide = reader.Float();
    if (reader.field() == request::kReplica) replica = ReadReplica(reader.Bytes());
  }
}

// A push's arrays, with their lengths and values checked.
struct ReceivedPush::Columns {
  Columns(const ReceivedPush& push, const Table& table)
      : count(push.keys_.size() / 8),
        values(push.gradients_.empty() ? 0 : count * table.settings().width()),
        keys(push.keys_, count, "keys"),
        gradients(push.gradients_, values, "gradients"),
        counts(push.counts_, 2 * count, "counts"),
        slots(push.slots_, push.slots_.empty() ? 0 : count, "slots"),
        update{push.header_, count, keys.data, gradients.data, counts.data, slots.data} {
    CheckRatesAndCounts(update, table.name());
    Require(AllFinite(gradients.data, values), "a gradient for table '", table.name(),
            "' is not finite");
  }

  const size_t count, values;
  const Column<uint64_t> keys;
  const Column<float> gradients, counts;
  const Column<int32_t> slots;
  const Update update;
};

void ReceivedPush::Apply(Table& table, uint32_t servers) const {
  const Columns columns(*this, table);
  CheckRouting(columns.update.keys, columns.count, servers);
  table.Push(columns.update);
}

OwnedUpdate ReceivedPush::Sum(const std::vector<const ReceivedPush*>& parts, const Table& table) {
  Require(!parts.empty(), "there is nothing to sum");
  Settings plain;  // the workers have scaled their gradients and dropped the padding
  plain.dim = table.settings().width();
  plain.has_padding = false;
  OwnedUpdate sum;
  sum.header = parts[0]->header_;
  bool skipped = false;
  std::list<Columns> columns;
  std::list<Buffer<float>> zeros;
  std::vector<Contribution> contributions;
  for (const ReceivedPush* part : parts) {
    const Update& update = columns.emplace_back(*part, table).update;
    skipped |= part->replica.skipped;
    if (update.count == 0) continue;
    const float* gradients = update.gradients;
    if (!gradients) gradients = zeros.emplace_back(update.count * plain.dim, 0.0f).data();
    // The oldest generation: if any rows are from before a load, the table refuses the step.
    const uint64_t generation = update.header.generation;
    sum.header.generation =
        contributions.empty() ? generation : std::min(sum.header.generation, generation);
    contributions.push_back(
        {update.count, update.keys, gradients, plain.dim, update.counts, update.slots});
  }
  Merge(plain, contributions, 1, sum);
  if (skipped) {
    sum.gradients.clear();
    sum.header.halvings = {};
  }
  return sum;
}

}  // namespace tf_ps
