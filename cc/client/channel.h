#ifndef CC_CLIENT_CHANNEL_H_
#define CC_CLIENT_CHANNEL_H_

#include <sys/types.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <string_view>

#include "cc/client/messages.h"

namespace tf_ps {

// One request on its way. Whoever takes it from the channel ends it with Succeed or Fail, once.
class Rpc {
 public:
  virtual ~Rpc() = default;
  virtual bool is_push() const = 0;
  // Returns the request's size, and writes it if `out` is not null.
  virtual size_t Write(char* out) const = 0;
  virtual void Succeed(std::string_view response) = 0;
  virtual void Fail(const Error& error) = 0;

  Envelope envelope;
};

// The queue between the client and whatever carries bytes to a cluster's servers: grpcio, from
// Python threads. It numbers each server's pushes without gaps, and bounds those in flight.
class Channel {
 public:
  static std::shared_ptr<Channel> Make(size_t servers);

  size_t servers() const { return lanes_.size(); }

  void SendPull(std::shared_ptr<Rpc> rpc);
  // Blocks while the server's window is full and `interruptions()` is `seen`. The rpc calls Settle
  // when it ends.
  void SendPush(std::shared_ptr<Rpc> rpc, uint64_t seen);
  void Settle(const Envelope& envelope);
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

  // Throws in a forked child, where the carrier's threads do not exist.
  void CheckProcess() const;

 private:
  struct Lane {
    uint64_t sent = 0;
    std::map<uint64_t, uint64_t> in_flight;  // push number to table id
  };

  explicit Channel(size_t servers);
  void Enqueue(std::shared_ptr<Rpc> rpc, std::unique_lock<std::mutex>& lock);
  void CheckOpen() const;

  const pid_t process_;
  const uint64_t session_;
  std::mutex mutex_;
  std::condition_variable queued_, settled_;
  std::vector<Lane> lanes_;
  std::deque<std::shared_ptr<Rpc>> queue_;
  bool closed_ = false;
  std::atomic<uint64_t> interruptions_{0};
};

}  // namespace tf_ps

#endif  // CC_CLIENT_CHANNEL_H_
