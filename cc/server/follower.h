#ifndef CC_SERVER_FOLLOWER_H_
#define CC_SERVER_FOLLOWER_H_

#include "cc/server/wal/journal.h"

namespace tf_ps {

// A backup's end of the stream from its primary. One thread uses it, and blocks in it.
class Follower {
 public:
  explicit Follower(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  // The stream's first message. Throws if none comes in `seconds`.
  std::string ReadHello(double seconds);

  // Journals and applies pushes, until a call or a snapshot's frame comes, which is the caller's to
  // deal with and is acknowledged at the next call. Without a whole copy, only the time is.
  // None once the stream has ended. Throws if the changes cannot be journaled.
  std::optional<std::pair<Shipment::Kind, Shipment>> Next(Journal& journal, bool is_whole);

  // For any thread: it ends the stream.
  void Close();
  // For any thread: the seconds for which the primary may still rely on an acknowledgement.
  double lease_left() const;

 private:
  bool Receive(int64_t deadline = 0);
  void ApplyPushes(Journal& journal, bool is_whole);
  void Acknowledge(Journal& journal, bool is_whole);
  void KeepInTail(Journal& journal);

  const std::unique_ptr<Stream> stream_;
  Frame frame_{};
  Shipment shipment_;  // in that frame
  bool owes_answer_ = false;
  std::atomic<bool> is_closed_{false};
  std::atomic<int64_t> answered_{0};
};

}  // namespace tf_ps

#endif  // CC_SERVER_FOLLOWER_H_
