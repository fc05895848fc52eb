#include "cc/client/registry.h"

#include <unordered_map>

namespace tf_ps {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<uint64_t, std::weak_ptr<TableClient>> clients;
  std::atomic<Attach> attach{nullptr};

  std::shared_ptr<TableClient> Find(uint64_t handle) {
    std::lock_guard lock(mutex);
    const auto found = clients.find(handle);
    return found == clients.end() ? nullptr : found->second.lock();
  }
};

// Never destroyed: TensorFlow's threads may outlive main().
Registry& TheRegistry() {
  static auto* registry = new Registry;
  return *registry;
}

}  // namespace

void RegisterClient(uint64_t handle, const std::shared_ptr<TableClient>& client) {
  std::lock_guard lock(TheRegistry().mutex);
  auto& clients = TheRegistry().clients;
  for (auto it = clients.begin(); it != clients.end();) {
    it = it->second.expired() ? clients.erase(it) : std::next(it);
  }
  clients[handle] = client;
}

void SetAttach(Attach attach) { TheRegistry().attach = attach; }

std::shared_ptr<TableClient> FindClient(uint64_t handle, const std::string& description) {
  Registry& registry = TheRegistry();
  if (auto client = registry.Find(handle)) return client;
  if (const Attach attach = registry.attach) attach(handle, description);
  if (auto client = registry.Find(handle)) return client;
  Fail(Code::kNotFound, "this graph's table is unknown here. Import tf_ps.ops before running it.");
}

}  // namespace tf_ps
