#ifndef CC_SERVER_DATA_SERVICE_H_
#define CC_SERVER_DATA_SERVICE_H_

#include "cc/server/dispatcher.h"
#include "cc/socket/handshake.h"

namespace tf_ps {

// The server's end of the data connections. What fails is declined: it then comes again through
// gRPC, and is counted and explained there.
class DataService {
 public:
  // `settings.keys` are the read-only one and the read-write one. Beyond `most_connections`,
  // clients are left to gRPC.
  DataService(std::shared_ptr<Dispatcher> dispatcher, Descriptor socket,
              Listener::Settings settings, size_t most_connections);
  // Stops the dispatcher too, which ends the connections.
  ~DataService();

  size_t connections() const { return connections_; }

 private:
  struct Client;

  void Admit(std::unique_ptr<Stream> stream, Right right);
  void Serve(const std::shared_ptr<Client>& client, Frame frame);

  const std::shared_ptr<Dispatcher> dispatcher_;
  const size_t most_connections_;
  std::atomic<size_t> connections_{0};
  std::optional<Listener> listener_;
};

}  // namespace tf_ps

#endif  // CC_SERVER_DATA_SERVICE_H_
