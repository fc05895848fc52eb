#ifndef CC_EMBEDDING_OWNED_UPDATE_H_
#define CC_EMBEDDING_OWNED_UPDATE_H_

#include "cc/base/buffer.h"
#include "cc/table/table.h"

namespace tf_ps {

// One worker's place in a synchronous step, whose parts the servers sum. As in protos/tf_ps.proto.
struct ReplicaPart {
  uint64_t group = 0, step = 0;
  uint32_t rank = 0, size = 1, piece = 0;
  bool more = false, skipped = false;
};

// A push that owns its data, so that it can wait in a queue. Its keys are distinct.
struct OwnedUpdate {
  UpdateHeader header;
  Buffer<uint64_t> keys;
  Buffer<float> gradients;  // empty to count only
  Buffer<float> counts;
  Buffer<int32_t> slots;  // may be empty
  ReplicaPart replica;

  Update view() const {
    return {header,        keys.size(),
            keys.data(),   gradients.empty() ? nullptr : gradients.data(),
            counts.data(), slots.empty() ? nullptr : slots.data()};
  }
};

}  // namespace tf_ps

#endif  // CC_EMBEDDING_OWNED_UPDATE_H_
