#include "cc/server/data_service.h"

#include "cc/base/meters.h"

namespace tf_ps {
namespace {

const char* MethodOf(uint32_t kind) {
  if (kind == FrameHeader::kPull) return "Pull";
  if (kind == FrameHeader::kPush) return "Push";
  Require(kind == FrameHeader::kBundle, "a frame is of an unknown kind");
  return "Bundle";
}

}  // namespace

struct DataService::Client {
  Right right;
  std::weak_ptr<Connection> connection;
  const Request::Abandoned has_gone = std::make_shared<std::atomic<bool>>(false);
  std::mutex mutex;
  std::unordered_set<uint64_t> unanswered;
};

DataService::DataService(std::shared_ptr<Dispatcher> dispatcher, Descriptor socket,
                         Listener::Settings settings, size_t most_connections)
    : dispatcher_(std::move(dispatcher)), most_connections_(most_connections) {
  listener_.emplace(std::move(socket), std::move(settings), [this](auto stream, size_t key) {
    Admit(std::move(stream), key == 0 ? Right::kRead : Right::kWrite);
  });
}

DataService::~DataService() {
  listener_.reset();
  dispatcher_->Stop();
}

void DataService::Admit(std::unique_ptr<Stream> stream, Right right) {
  if (connections_ >= most_connections_) return;
  Connection::Options options;
  options.waits_for_peer = true;
  const auto connection =
      std::make_shared<Connection>(dispatcher_->loop(), std::move(stream), options);
  const auto client = std::make_shared<Client>();
  client->right = right;
  client->connection = connection;
  ++connections_;
  connection->Start([this, client](Frame frame) { Serve(client, std::move(frame)); },
                    [this, client] { *client->has_gone = true, --connections_; });
}

void DataService::Serve(const std::shared_ptr<Client>& client, Frame frame) {
  const FrameHeader header = frame.header;
  const char* method = MethodOf(header.kind);
  {
    std::lock_guard lock(client->mutex);
    Require(client->unanswered.insert(header.id).second, "two requests have one id");
  }
  auto reply = [this, client, header, method, began = Nanoseconds()](const Status& status,
                                                                     Buffer<char> response) {
    {
      std::lock_guard lock(client->mutex);
      client->unanswered.erase(header.id);
    }
    if (status.ok()) {
      dispatcher_->stats().Count(method, 0, 1e-9 * (Nanoseconds() - began));
      if (header.kind == FrameHeader::kPush) response = CopyOf(dispatcher_->lsn());
    }
    if (const std::shared_ptr<Connection> connection = client->connection.lock()) {
      const auto kind = status.ok() ? FrameHeader::kAnswer : FrameHeader::kDeclined;
      connection->Send(header.id, kind, std::move(response));
    }
  };
  dispatcher_->Serve(
      std::make_shared<Request>(Request{FrameHeader::Kind(header.kind), client->right,
                                        std::move(frame.body), reply, client->has_gone}));
}

}  // namespace tf_ps
