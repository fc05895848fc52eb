#ifndef CC_NET_BUNDLE_H_
#define CC_NET_BUNDLE_H_

#include <cstdint>
#include <memory>
#include <vector>

namespace tf_ps {

class Channel;
class Rpc;

// Holds the pulls and pushes that remote transports make on this thread, and sends them as one
// request to each server. Embedded transports ignore it. It lives on the stack:
//
//     Bundle bundle;
//     for (...) pulls.push_back(transport.StartPull(...));
//     bundle.Send();
//     for (auto& pull : pulls) pull->Wait();
//
// A held pull sees the pushes held before it, and may see those held after it. Waiting for it on
// this thread before Send throws, and Drain does not wait for held pushes. A bundle inside another
// hands its requests to the outer one.
class Bundle {
 public:
  Bundle();
  // Without Send, the pushes are dropped before they have a number, and the pulls fail.
  ~Bundle();
  Bundle(const Bundle&) = delete;
  Bundle& operator=(const Bundle&) = delete;

  // Blocks while a server's window of pushes is full. Later requests are not held.
  void Send();

  // For transports: the bundle that is holding this thread's requests, or null.
  static Bundle* Current();
  // `bytes` is the size of the request or of its response, whichever is larger.
  void Hold(std::shared_ptr<Channel> channel, std::shared_ptr<Rpc> rpc, size_t bytes);
  bool Holds(const Rpc& rpc) const;

 private:
  struct Held {
    std::shared_ptr<Channel> channel;
    std::shared_ptr<Rpc> rpc;
    size_t bytes;
    uint64_t interruptions;
  };

  void SendRound(bool together);

  Bundle* const outer_;
  std::vector<Held> held_;
  size_t sent_ = 0;
};

}  // namespace tf_ps

#endif  // CC_NET_BUNDLE_H_
