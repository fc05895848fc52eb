#ifndef CC_CLIENT_CHANNEL_H_
#define CC_CLIENT_CHANNEL_H_

#include <sys/types.h>

#include <condition_variable>
#include <deque>
#include <map>

#include "cc/client/lines.h"

namespace tf_ps {

// The way from the client to a cluster's servers. It numbers each server's pushes without gaps, and
// bounds those in flight. A request takes its server's line if there is one. Otherwise it waits in
// a queue for grpcio, whose Python threads Take it.
class Channel {
 public:
  static std::shared_ptr<Channel> Make(size_t servers);

  size_t servers() const { return lanes_.size(); }
  Lines& lines() { return lines_; }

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
  void Dispatch(std::shared_ptr<Rpc> rpc, std::unique_lock<std::mutex>& lock);
  void Enqueue(std::shared_ptr<Rpc> rpc);
  void CheckOpen() const;

  const pid_t process_;
  const uint64_t session_;
  std::mutex mutex_;
  std::condition_variable queued_, settled_;
  std::vector<Lane> lanes_;
  std::deque<std::shared_ptr<Rpc>> queue_;
  bool closed_ = false;
  std::atomic<uint64_t> interruptions_{0};
  Lines lines_;
};

}  // namespace tf_ps

#endif  // CC_CLIENT_CHANNEL_H_
