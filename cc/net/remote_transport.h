#ifndef CC_NET_REMOTE_TRANSPORT_H_
#define CC_NET_REMOTE_TRANSPORT_H_

#include "cc/net/channel.h"

namespace tf_ps {

// Splits each batch by server, and into requests of a bounded size, and sends them all at once.
std::shared_ptr<Transport> MakeRemoteTransport(std::shared_ptr<Channel> channel, uint64_t table_id,
                                               std::string table_name, size_t width);

}  // namespace tf_ps

#endif  // CC_NET_REMOTE_TRANSPORT_H_
