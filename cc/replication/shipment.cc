#include "cc/replication/shipment.h"

#include "cc/net/messages.h"
#include "cc/net/protobuf.h"

namespace tf_ps {
namespace {

enum : uint32_t { kPosition = 1, kCommitted, kFields, kPayload };

size_t Write(const Shipment& shipment, char* out) {
  protobuf::Writer writer(out);
  writer.Varint(kPosition, shipment.position);
  writer.Varint(kCommitted, shipment.committed);
  for (const Shipment::Parts& parts : shipment.frames) {
    writer.String(kFields, parts[0]);
    for (size_t i = 1; i < parts.size(); ++i) {
      char* room = writer.Payload(kPayload, parts[i].size(), kPaddingField);
      if (room) parts[i].copy(room, parts[i].size());
    }
  }
  return writer.size();
}

}  // namespace

Buffer<char> Shipment::Encode() const {
  Buffer<char> message(Write(*this, nullptr));
  Write(*this, message.data());
  return message;
}

Shipment Shipment::Decode(std::string_view message) {
  Shipment shipment;
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == kPosition) shipment.position = reader.Varint();
    if (reader.field() == kCommitted) shipment.committed = reader.Varint();
    if (reader.field() == kFields) shipment.frames.push_back({reader.Bytes()});
    if (reader.field() != kPayload) continue;
    Require(!shipment.frames.empty(), "a shipment has a payload of no frame");
    shipment.frames.back().push_back(reader.Bytes());
  }
  return shipment;
}

}  // namespace tf_ps
