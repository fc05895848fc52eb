#include "cc/net/bundle_rpc.h"

#include <algorithm>

namespace tf_ps {

BundleRpc::BundleRpc(const std::vector<std::shared_ptr<Rpc>>& rpcs) {
  envelope.server = rpcs.front()->envelope.server;
  for (const auto& rpc : rpcs) items_.push_back({rpc, {}});
}

size_t BundleRpc::Write(char* out) const {
  protobuf::Writer writer(out);
  for (const Item& item : items_) {
    const Rpc& rpc = *item.rpc;
    if (char* room = AddToBundle(writer, rpc.is_push(), rpc.Write(nullptr))) rpc.Write(room);
  }
  return writer.size();
}

std::string_view BundleRpc::LsnIn(std::string_view response) const {
  return ReadBundleLsn(response);
}

void BundleRpc::Succeed(std::string_view response) {
  std::vector<Outcome> outcomes;
  try {
    outcomes = ReadBundleResponse(response, items_.size());
  } catch (const Error& error) {
    return Fail(Error(Code::kInternal, error.what()));
  }
  const std::vector<Item> items = std::exchange(items_, {});
  for (size_t i = 0; i < items.size(); ++i) {
    if (outcomes[i].status.code == 0) {
      items[i].rpc->Succeed(outcomes[i].response);
    } else {
      items[i].rpc->NoteFailedAttempt(outcomes[i].status);
      items_.push_back({items[i].rpc, std::move(outcomes[i].status)});
    }
  }
}

void BundleRpc::Fail(const Error& error) {
  for (const Item& item : std::exchange(items_, {})) item.rpc->Fail(error);
}

void BundleRpc::NoteFailedAttempt(const Status& status) {
  for (const Item& item : items_) item.rpc->NoteFailedAttempt(status);
}

void BundleRpc::Remove(const Rpc& rpc) {
  auto is_it = [&](const Item& item) { return item.rpc.get() == &rpc; };
  items_.erase(std::remove_if(items_.begin(), items_.end(), is_it), items_.end());
}

}  // namespace tf_ps
