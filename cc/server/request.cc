#include "cc/server/request.h"

namespace tf_ps {

void Request::Parse() {
  auto denied = [] {
    return Error(Code::kPermissionDenied,
                 "This token is read-only, and Push needs one that may write.");
  };
  if (kind == FrameHeader::kPull) return void(pulls.emplace_back(ViewOf(message)));
  if (kind == FrameHeader::kPush) {
    if (right != Right::kWrite) throw denied();
    Require(pushes.emplace_back(ViewOf(message)).envelope.sequence > 0,
            "Pushes are numbered from 1.");
    return;
  }
  const ReceivedBundle bundle(ViewOf(message));
  pushes = std::vector<ReceivedPush>(bundle.pushes.begin(), bundle.pushes.end());
  pulls = std::vector<ReceivedPull>(bundle.pulls.begin(), bundle.pulls.end());
  if (right != Right::kWrite) {
    if (pulls.empty()) throw denied();
    return outcomes.assign(pushes.size(), StatusOf(denied()));
  }
  uint64_t last = 0;
  for (const ReceivedPush& push : pushes) {
    Require(push.envelope.session == pushes[0].envelope.session &&
                std::exchange(last, push.envelope.sequence) < push.envelope.sequence,
            "The pushes of a bundle must be of one session, with rising numbers from 1 on.");
  }
}

PushPtr PushOf(Buffer<char> message) {
  const auto owner = std::make_shared<Request>(
      Request{FrameHeader::kPush, Right::kWrite, std::move(message), nullptr, nullptr});
  return {owner, &owner->pushes.emplace_back(ViewOf(owner->message))};
}

}  // namespace tf_ps
