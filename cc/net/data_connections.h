#ifndef CC_NET_DATA_CONNECTIONS_H_
#define CC_NET_DATA_CONNECTIONS_H_

#include <functional>
#include <string>

#include "cc/net/rpc.h"

namespace tf_ps {

// Carries requests over one plain connection to each server, all on the thread that calls Run.
//
// What a server declines, what fails in a bundle, and all that is under way when a data connection
// ends, is given back, to go through gRPC, which has the retries and the errors. That is safe
// because a pull changes nothing and a repeated push is applied once.
class DataConnections {
 public:
  using GiveBack = std::function<void(std::shared_ptr<Rpc>)>;

  DataConnections(size_t servers, GiveBack give_back);
  ~DataConnections();

  // False if its server has no data connection.
  bool Send(const std::shared_ptr<Rpc>& rpc);

  // Takes over a connected socket. It is closed at once if the server has a data connection
  // already.
  void Open(size_t server, int socket);
  void Drop(size_t server);
  bool IsOpen(size_t server);
  // For how many nanoseconds the oldest request on the data connection has gone without an answer.
  int64_t LongestWait(size_t server);
  // What came with the answer to the latest push, also on a data connection that has ended since.
  std::string Lsn(size_t server);

  // Returns after Close, when everything has been given back.
  void Run();
  void Close();

 private:
  // What only Run's thread touches.
  struct Traffic {
    FrameReader reader;
    Buffer<char> incoming, outgoing;
    size_t sent = 0;
  };
  struct Connection {
    int socket = -1;  // closed by Run's thread alone, so that its number is not reused under it
    uint64_t queued = 0, written = 0;
    std::map<uint64_t, std::shared_ptr<Rpc>> under_way;
    std::string lsn;
    Traffic traffic;
  };

  void Write(Connection& connection, int socket);
  void Read(Connection& connection, int socket);
  void End(Connection& connection);
  void Wake();

  const GiveBack give_back_;
  const int wake_;
  std::mutex mutex_;
  std::vector<Connection> connections_;
  bool woken_ = false, closed_ = false;
};

}  // namespace tf_ps

#endif  // CC_NET_DATA_CONNECTIONS_H_
