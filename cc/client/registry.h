// How an op finds its table. Ops name it by attributes, so their graph can run in another process.
#ifndef CC_CLIENT_REGISTRY_H_
#define CC_CLIENT_REGISTRY_H_

#include "cc/client/table_client.h"

namespace tf_ps {

// Makes `client` known under `handle` for as long as someone else keeps it alive.
void RegisterClient(uint64_t handle, const std::shared_ptr<TableClient>& client);

// Called for a handle that is unknown here. It registers the table that `description` names, or
// throws.
using Attach = void (*)(uint64_t handle, const std::string& description);
void SetAttach(Attach attach);

std::shared_ptr<TableClient> FindClient(uint64_t handle, const std::string& description);

}  // namespace tf_ps

#endif  // CC_CLIENT_REGISTRY_H_
