// The field numbers of protos/journal.proto that native code reads or writes.
#ifndef CC_SERVER_JOURNAL_FIELDS_H_
#define CC_SERVER_JOURNAL_FIELDS_H_

#include <cstdint>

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

#endif  // CC_SERVER_JOURNAL_FIELDS_H_
