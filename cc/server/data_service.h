#ifndef CC_SERVER_DATA_SERVICE_H_
#define CC_SERVER_DATA_SERVICE_H_

#include "cc/server/dispatcher.h"
#include "cc/socket/pipe.h"

namespace tf_ps {

// The server's end of the data connections. What fails is declined: it then comes again through
// gRPC, and is counted and explained there. Thread-safe.
class DataService {
 public:
  // `settings.keys` are a read-only one and a read-write one for each partition. One more, if there
  // is, lets in other servers. Beyond `most_connections`, clients are left to gRPC.
  DataService(Descriptor socket, Listener::Settings settings, size_t most_connections);

  // It gets the partition's later connections, and they end when it stops. Null: they are refused.
  void Serve(size_t partition, std::shared_ptr<Dispatcher> dispatcher);

  // Blocks for a stream that another server has opened. Null after Close.
  std::unique_ptr<Stream> AcceptServer() { return of_servers_.Take().value_or(nullptr); }
  void Close();

  size_t connections() const { return clients_.use_count() - 1; }

 private:
  void Admit(std::unique_ptr<Stream> stream, size_t key);

  const size_t most_connections_;
  const std::shared_ptr<char> clients_ = std::make_shared<char>();  // each connection has a share
  std::mutex mutex_;
  std::vector<std::shared_ptr<Dispatcher>> dispatchers_;
  Inbox<std::unique_ptr<Stream>> of_servers_;
  std::optional<Listener> listener_;
};

}  // namespace tf_ps

#endif  // CC_SERVER_DATA_SERVICE_H_
