#ifndef CC_NET_CHANNEL_H_
#define CC_NET_CHANNEL_H_

#include <sys/types.h>

#include <condition_variable>
#include <deque>
#include <map>

#include "cc/net/data_connections.h"

namespace tf_ps {

// The way from the client to a cluster's servers. It numbers each server's pushes without gaps, and
// bounds the requests in flight that carry them. A request takes its server's data connection if
// there is one. Otherwise it waits in a queue for grpcio, whose Python threads Take it.
class Channel {
 public:
  static std::shared_ptr<Channel> Make(size_t servers);

  size_t servers() const { return windows_.size(); }
  DataConnections& connections() { return connections_; }

  // Servers before protocol 2 do not know the Bundle call.
  bool TakesBundles(size_t server) const { return windows_[server].takes_bundles; }
  void SetTakesBundles(size_t server, bool takes) { windows_.at(server).takes_bundles = takes; }

  // Sends pulls and pushes for one server as one request. If there is a push, it blocks while the
  // server's window is full and `interruptions()` is `seen`. A push calls Settle when it ends.
  void Send(std::vector<std::shared_ptr<Rpc>> rpcs, uint64_t seen);
  void Settle(const Envelope& envelope);
  // For a pull that was answered uncommitted.
  void NoteUncommittedRead(const Envelope& pull);
  // Waits until the pushes that such pulls saw are settled, or for an interruption.
  void AwaitReadPushes();
  // Waits for the table's pushes that have been sent so far.
  void Drain(uint64_t table_id);

  // Ends the waits that are under way, so that their threads can see a Ctrl-C. The requests go on,
  // and a push that was waiting for the window is queued beyond it, so that no update is torn.
  void Interrupt();
  uint64_t interruptions() const { return interruptions_; }
  // Throws kCancelled if there has been one since `interruptions()` was `seen`.
  void CheckInterruptions(uint64_t seen) const;

  // Blocks for the next request. Null once the channel is closed.
  std::shared_ptr<Rpc> Take();
  // Fails what is still queued, and all that comes later.
  void Close();

  // Throws in a forked child, where the RPC threads do not exist.
  void CheckProcess() const;
  // Throws there too, and once the channel is closed.
  void CheckUsable();

 private:
  struct Push {
    uint64_t table_id;
    uint64_t request;  // the number of the first push that it was sent with
  };
  struct Window {
    uint64_t sent = 0;
    uint64_t read = 0;                   // the last push that a pull has seen uncommitted
    std::map<uint64_t, Push> in_flight;  // by number
    size_t requests = 0;                 // that have a push in flight
    std::atomic<bool> takes_bundles{true};
  };

  explicit Channel(size_t servers);
  void Number(Window& window, Rpc& rpc, uint64_t request);
  void Enqueue(std::shared_ptr<Rpc> rpc);
  void CheckOpen() const;

  const pid_t process_;
  const uint64_t session_;
  std::mutex mutex_;
  std::condition_variable queued_, settled_;
  std::vector<Window> windows_;
  std::deque<std::shared_ptr<Rpc>> queue_;
  bool closed_ = false;
  std::atomic<uint64_t> interruptions_{0};
  DataConnections connections_;
};

}  // namespace tf_ps

#endif  // CC_NET_CHANNEL_H_
