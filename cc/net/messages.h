// The Pull and Push messages of protos/tf_ps.proto, as the client writes and the server reads them.
#ifndef CC_NET_MESSAGES_H_
#define CC_NET_MESSAGES_H_

#include <string>
#include <string_view>
#include <vector>

#include "cc/net/transport.h"

namespace tf_ps {

constexpr uint32_t kPaddingField = 15;

// The fields that both requests begin with.
struct Envelope {
  uint64_t table_id = 0;
  std::string table_name;
  uint32_t server = 0;
  uint64_t session = 0;
  uint64_t sequence = 0;  // a push's own number, or the last push that a pull must see
  uint64_t settled = 0;
};

// The keys of a batch that go into one request: a run of them, or those at `positions`.
struct Piece {
  size_t first = 0, count = 0;
  Buffer<uint32_t> positions;
};

// Each returns the message's size, and writes it if `out` is not null.
size_t WritePullRequest(const Envelope& envelope, PullOptions options, const uint64_t* keys,
                        const Piece& piece, char* out);
size_t WritePushRequest(const Envelope& envelope, const Update& update, size_t width,
                        const Piece& piece, char* out, const ReplicaPart& replica = {});

struct PullResult {
  uint64_t generation = 0;
  int64_t held = 0;  // nanoseconds
};

// Puts the rows in their places.
PullResult ReadPullResponse(std::string_view message, size_t width, const Piece& piece,
                            float* rows);

// A request as the server receives it. It points into the message, which must outlive it.
class ReceivedRequest {
 public:
  Envelope envelope;

 protected:
  // Throws unless every key is routed to `envelope.server` of `servers`.
  void CheckRouting(const uint64_t* keys, size_t count, uint32_t servers) const;
  std::string_view keys_;
};

class ReceivedPull : public ReceivedRequest {
 public:
  explicit ReceivedPull(std::string_view message);
  bool reads_uncommitted() const { return options_.uncommitted; }
  size_t ResponseSize(const RowSource& table) const;
  // `out` is 8-byte aligned.
  void Respond(const RowSource& table, uint32_t servers, char* out) const;

 private:
  size_t RowBytes(const RowSource& table) const;
  PullOptions options_;
  int64_t received_;
};

class ReceivedPush : public ReceivedRequest {
 public:
  explicit ReceivedPush(std::string_view message);
  // Checks every length and value before any row changes.
  void Apply(Table& table, uint32_t servers) const;

  // The one update that the parts of a synchronous step make together.
  static OwnedUpdate Sum(const std::vector<const ReceivedPush*>& parts, const Table& table);

  std::string_view message;
  ReplicaPart replica;

 private:
  struct Columns;
  UpdateHeader header_;
  std::string_view gradients_, counts_, slots_;
};

}  // namespace tf_ps

#endif  // CC_NET_MESSAGES_H_
