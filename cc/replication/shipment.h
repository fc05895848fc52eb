// What a primary sends a backup. protos/replication.proto describes the stream.
#ifndef CC_REPLICATION_SHIPMENT_H_
#define CC_REPLICATION_SHIPMENT_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "cc/base/buffer.h"

namespace tf_ps {

// For so long after it sent what a backup has answered, a primary may take itself to be one.
constexpr int64_t kLeaseNanoseconds = 1'000'000'000;

// It points into the bytes that it was made from.
struct Shipment {
  enum Kind : uint32_t { kHello = 16, kPushes, kCall, kSnapshot, kHeartbeat, kAcknowledgement };
  // A frame of a journal or of a snapshot: its fields, and then its payloads.
  using Parts = std::vector<std::string_view>;

  static Shipment Decode(std::string_view message);
  Buffer<char> Encode() const;

  uint64_t position = 0;   // of the first frame
  uint64_t committed = 0;  // all in-sync copies have the changes up to here
  std::vector<Parts> frames = {};
};

}  // namespace tf_ps

#endif  // CC_REPLICATION_SHIPMENT_H_
