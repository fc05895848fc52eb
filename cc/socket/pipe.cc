#include "cc/socket/pipe.h"

namespace tf_ps {

Pipe::Pipe(std::unique_ptr<Stream> stream)
    : connection_(std::make_shared<Connection>(
          loop_, std::move(stream), Connection::Options{UINT32_MAX, false, /*keeps_order=*/true})) {
  connection_->Start([this](Frame frame) { received_.Put(std::move(frame.body)); },
                     [this] { received_.Close(); });
}

void Pipe::Send(Buffer<char> message) {
  Require(message.size() <= UINT32_MAX, "a message between workers may have 4 GiB, not ",
          message.size(), " bytes");
  connection_->Send(0, 0, std::move(message));
}

void Pipe::Close(double seconds) {
  connection_->AwaitSent(seconds);
  connection_->Close();
  loop_->Stop();
  received_.Close();
}

PipeListener::PipeListener(Descriptor socket, Listener::Settings settings) {
  listener_.emplace(std::move(socket), std::move(settings), [this](auto stream, size_t) {
    accepted_.Put(std::make_shared<Pipe>(std::move(stream)));
  });
}

void PipeListener::Close() {
  listener_.reset();
  accepted_.Close();
}

}  // namespace tf_ps
