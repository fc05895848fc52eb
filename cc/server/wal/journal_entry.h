// What native code reads or writes of protos/journal.proto.
#ifndef CC_SERVER_WAL_JOURNAL_ENTRY_H_
#define CC_SERVER_WAL_JOURNAL_ENTRY_H_

#include <cstdint>

#include "cc/table/retention.h"

namespace tf_ps::fields {

namespace entry {
enum : uint32_t { kMethod = 1, kTableId, kSessions, kEvictions, kAnswer, kRun, kGroup, kShards };
}
namespace session {
enum : uint32_t { kId = 1, kDone, kRefusals };
}
namespace refusal {
enum : uint32_t { kSequence = 1, kInvalid, kMessage };
}
namespace eviction {
enum : uint32_t { kRound = 1, kCutoff, kShards };
}
namespace shards {
enum : uint32_t { kFirst = 1, kEnd };
}
namespace run {
enum : uint32_t { kId = 1, kPosition };
}
namespace state {
enum : uint32_t { kSessions = 3, kRuns = 5 };
}

}  // namespace tf_ps::fields

namespace tf_ps {

struct EntryFields {
  explicit EntryFields(std::string_view entry);

  bool is_push = false, is_piece = false;
  uint64_t table_id = 0;
  ShardRange shards{0, 0};  // of a pass
  std::vector<Eviction> evictions;
};

std::string Encode(const Eviction& eviction);

}  // namespace tf_ps

#endif  // CC_SERVER_WAL_JOURNAL_ENTRY_H_
