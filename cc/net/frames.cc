#include "cc/net/frames.h"

#include <sys/socket.h>

#include <cerrno>

#include "cc/base/error.h"

namespace tf_ps {
namespace {

template <class Move>
bool MoveRest(size_t size, size_t& done, Move move) {
  while (done < size) {
    const ssize_t moved = move(done, size - done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0 && errno == EAGAIN) return false;
    if (moved <= 0) Fail(Code::kUnavailable, "the data connection has ended");
    done += moved;
  }
  return true;
}

bool ReceiveRest(int socket, char* bytes, size_t size, size_t& received) {
  return MoveRest(size, received, [&](size_t from, size_t count) {
    return recv(socket, bytes + from, count, MSG_DONTWAIT);
  });
}

}  // namespace

bool FrameReader::ReadHeader(int socket) {
  char* const bytes = reinterpret_cast<char*>(&header_);
  if (!ReceiveRest(socket, bytes, sizeof header_, header_bytes_)) return false;
  if (header_.size > kLargestFrame) Fail(Code::kUnavailable, "a frame is too large");
  return true;
}

bool FrameReader::ReadBody(int socket, char* body) {
  if (!ReceiveRest(socket, body, header_.size, body_bytes_)) return false;
  header_bytes_ = body_bytes_ = 0;
  return true;
}

bool SendRest(int socket, const char* bytes, size_t size, size_t& sent) {
  return MoveRest(size, sent, [&](size_t from, size_t count) {
    return send(socket, bytes + from, count, MSG_DONTWAIT | MSG_NOSIGNAL);
  });
}

}  // namespace tf_ps
