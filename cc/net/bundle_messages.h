// The BundleRequest, BundleResponse and Outcome of protos/tf_ps.proto. They hold messages.h's.
#ifndef CC_NET_BUNDLE_MESSAGES_H_
#define CC_NET_BUNDLE_MESSAGES_H_

#include "cc/base/status.h"
#include "cc/net/messages.h"
#include "cc/net/protobuf.h"

namespace tf_ps {

constexpr size_t kMostInBundle = 1024;

struct Outcome {
  Status status;
  std::string_view response;
};

// It points into `message`.
Outcome ReadOutcome(std::string_view message);
Buffer<char> OutcomeOfFailure(const Status& status);

// Aligned room for a request of `size` bytes, or null when `writer` only measures.
char* AddToBundle(protobuf::Writer& writer, bool is_push, size_t size);

// Throws unless there are `count`. They point into `message`.
std::vector<Outcome> ReadBundleResponse(std::string_view message, size_t count);
std::string_view ReadBundleLsn(std::string_view message);

// The requests in a bundle. They point into the message.
struct ReceivedBundle {
  explicit ReceivedBundle(std::string_view message);
  std::vector<std::string_view> pushes, pulls;
};

// A server's response. Rows go from the tables straight to their places in it.
class BundleResponse {
 public:
  BundleResponse(uint32_t servers, std::string lsn) : servers_(servers), lsn_(std::move(lsn)) {}

  // One call for each request, in order: a push or a failed pull, or a pull that is to be read.
  void Add(Status status) { items_.push_back({std::move(status)}); }
  void Add(const ReceivedPull& pull, std::shared_ptr<const RowSource> table);

  Buffer<char> Write();
  int code(size_t index) const { return items_.at(index).status.code; }

 private:
  struct Item {
    Status status;
    const ReceivedPull* pull = nullptr;
    std::shared_ptr<const RowSource> table = nullptr;
    size_t size = 0;
    char* room = nullptr;
  };

  size_t LayOut(char* out);

  const uint32_t servers_;
  const std::string lsn_;
  std::vector<Item> items_;
  size_t pulled_bytes_ = 0;
};

}  // namespace tf_ps

#endif  // CC_NET_BUNDLE_MESSAGES_H_
