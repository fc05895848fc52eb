#ifndef CC_NET_DATA_CONNECTIONS_H_
#define CC_NET_DATA_CONNECTIONS_H_

#include <map>
#include <string>

#include "cc/net/rpc.h"

namespace tf_ps {

// Carries requests over one connection to each server. Thread-safe.
//
// What a server declines, what fails in a bundle, and all that is under way when a data connection
// ends, is given back, to go through gRPC, which has the retries and the errors. That is safe
// because a pull changes nothing and a repeated push is applied once.
class DataConnections {
 public:
  using GiveBack = std::function<void(std::shared_ptr<Rpc>)>;

  DataConnections(size_t servers, GiveBack give_back);
  ~DataConnections() { Close(); }

  // False if its server has no data connection. Requests leave in this order, once Send is called.
  bool Queue(const std::shared_ptr<Rpc>& rpc);
  // With `linger`, small requests wait a moment for the next one, to leave with it.
  void Send(size_t server, bool linger = false);

  // The stream is closed at once if the server has a data connection already.
  void Open(size_t server, std::unique_ptr<Stream> stream);
  void Drop(size_t server);
  bool IsOpen(size_t server);
  // For how many nanoseconds the oldest request on the data connection has gone without an answer.
  int64_t LongestWait(size_t server);
  // What came with the answer to the latest push, also on a data connection that has ended since.
  std::string Lsn(size_t server);

  // Returns when everything has been given back.
  void Close();

 private:
  struct Link {
    std::mutex writing;  // before `mutex_`. Nothing is given back while it is being encoded.
    std::shared_ptr<Connection> connection;
    uint64_t queued = 0, written = 0;
    size_t unwritten_bytes = 0;
    std::map<uint64_t, std::shared_ptr<Rpc>> under_way;
    std::string lsn;
  };

  void Write(Link& link);
  void OnFrame(Link& link, Frame frame);
  void End(Link& link);
  void EndLinger();

  const GiveBack give_back_;
  std::mutex mutex_;
  std::vector<Link> links_;
  std::shared_ptr<EventLoop> loop_;  // from the first connection on
  std::optional<Timer> linger_timer_;
  bool is_lingering_ = false, closed_ = false;
};

}  // namespace tf_ps

#endif  // CC_NET_DATA_CONNECTIONS_H_
