#include "cc/server/data_service.h"

#include "cc/base/meters.h"
#include "cc/net/bundle_messages.h"
#include "cc/net/push_outcome.h"

namespace tf_ps {
namespace {

struct Client {
  Dispatcher* dispatcher;  // whose loop holds the connection
  Right right;
  std::weak_ptr<Connection> connection;
  const Request::Abandoned has_gone = std::make_shared<std::atomic<bool>>(false);
  std::mutex mutex;
  std::unordered_set<uint64_t> unanswered;
};

const char* MethodOf(uint32_t kind) {
  if (kind == FrameHeader::kPull) return "Pull";
  if (kind == FrameHeader::kPush) return "Push";
  Require(kind == FrameHeader::kBundle, "a frame is of an unknown kind");
  return "Bundle";
}

void ServeFrame(const std::shared_ptr<Client>& client, Frame frame) {
  const FrameHeader header = frame.header;
  const char* method = MethodOf(header.kind);
  {
    std::lock_guard lock(client->mutex);
    Require(client->unanswered.insert(header.id).second, "two requests have one id");
  }
  auto reply = [client, header, method, began = Nanoseconds()](const Status& status,
                                                               Buffer<char> response) {
    {
      std::lock_guard lock(client->mutex);
      client->unanswered.erase(header.id);
    }
    if (status.ok()) {
      client->dispatcher->stats().Count(method, 0, 1e-9 * (Nanoseconds() - began));
      if (header.kind == FrameHeader::kPush) response = CopyOf(client->dispatcher->lsn());
    } else if (!IsRefusal(status)) {
      response = OutcomeOfFailure(status);
    }
    if (const std::shared_ptr<Connection> connection = client->connection.lock()) {
      const auto kind = status.ok() ? FrameHeader::kAnswer : FrameHeader::kDeclined;
      connection->Send(header.id, kind, std::move(response));
    }
  };
  client->dispatcher->Serve(
      std::make_shared<Request>(Request{FrameHeader::Kind(header.kind), client->right,
                                        std::move(frame.body), reply, client->has_gone}));
}

}  // namespace

DataService::DataService(Descriptor socket, Listener::Settings settings, size_t most_connections)
    : most_connections_(most_connections), dispatchers_(settings.keys.size() / 2) {
  listener_.emplace(std::move(socket), std::move(settings),
                    [this](auto stream, size_t key) { Admit(std::move(stream), key); });
}

void DataService::Serve(size_t partition, std::shared_ptr<Dispatcher> dispatcher) {
  std::lock_guard lock(mutex_);
  dispatchers_.at(partition).swap(dispatcher);
}

void DataService::Close() {
  listener_.reset();
  of_servers_.Close();
}

void DataService::Admit(std::unique_ptr<Stream> stream, size_t key) {
  if (key / 2 == dispatchers_.size()) return of_servers_.Put(std::move(stream));
  std::lock_guard lock(mutex_);
  Dispatcher* dispatcher = dispatchers_[key / 2].get();
  if (!dispatcher || connections() >= most_connections_) return;
  Connection::Options options;
  options.waits_for_peer = true;
  const auto connection =
      std::make_shared<Connection>(dispatcher->loop(), std::move(stream), options);
  const auto client = std::make_shared<Client>();
  client->dispatcher = dispatcher;
  client->right = key % 2 ? Right::kWrite : Right::kRead;
  client->connection = connection;
  connection->Start([client](Frame frame) { ServeFrame(client, std::move(frame)); },
                    [client, share = clients_] { *client->has_gone = true; });
}

}  // namespace tf_ps
