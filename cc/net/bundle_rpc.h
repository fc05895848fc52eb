#ifndef CC_NET_BUNDLE_RPC_H_
#define CC_NET_BUNDLE_RPC_H_

#include "cc/net/rpc.h"

namespace tf_ps {

// Several pushes and pulls for one server, as one request. It shrinks as they end, so that sending
// it again repeats only the others.
class BundleRpc : public Rpc {
 public:
  struct Item {
    std::shared_ptr<Rpc> rpc;
    Status status;  // why it is still here, after Succeed
  };

  // The pushes come first.
  explicit BundleRpc(const std::vector<std::shared_ptr<Rpc>>& rpcs);

  FrameHeader::Kind kind() const override { return FrameHeader::kBundle; }
  size_t Write(char* out) const override;
  std::string_view LsnIn(std::string_view response) const override;
  // Ends the items that succeeded, and keeps the others.
  void Succeed(std::string_view response) override;
  void Fail(const Error& error) override;
  void NoteFailedAttempt(const Status& status) override;
  bool has_failed_items() const override { return !items_.empty(); }

  const std::vector<Item>& items() const { return items_; }
  // The caller takes over the duty to end it.
  void Remove(const Rpc& rpc);

 private:
  std::vector<Item> items_;
};

}  // namespace tf_ps

#endif  // CC_NET_BUNDLE_RPC_H_
