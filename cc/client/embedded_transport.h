#ifndef CC_CLIENT_EMBEDDED_TRANSPORT_H_
#define CC_CLIENT_EMBEDDED_TRANSPORT_H_

#include "cc/net/transport.h"

namespace tf_ps {

// Calls a table in this process. Large pushes are applied by a helper thread, while the caller
// finishes its step.
std::shared_ptr<Transport> MakeEmbeddedTransport(std::shared_ptr<Table> table);

// Refuses pushes.
std::shared_ptr<Transport> MakeReadOnlyTransport(std::shared_ptr<const RowSource> rows);

}  // namespace tf_ps

#endif  // CC_CLIENT_EMBEDDED_TRANSPORT_H_
