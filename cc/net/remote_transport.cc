#include "cc/net/remote_transport.h"

#include <algorithm>

#include "cc/net/bundle.h"
#include "cc/net/push_outcome.h"

namespace tf_ps {
namespace {

// A server holds a synchronous step's parts whole anyway, so small pieces would gain nothing.
constexpr size_t kPartBytes = 32 << 20;
constexpr std::chrono::milliseconds kGlance{100};

// At most, in a push: a key, its counts, its slot and its gradient.
size_t BytesPerKey(size_t width) { return 20 + 4 * width; }

// Calls `send(server, piece)` for pieces that together hold every key once.
template <class Send>
void Split(const uint64_t* keys, size_t count, size_t servers, size_t width, Send send,
           size_t request_bytes = kRequestBytes) {
  const size_t most = request_bytes / BytesPerKey(width);
  if (servers == 1) {
    const size_t pieces = (count + most - 1) / most;
    for (size_t i = 0; i < pieces; ++i) {
      const size_t first = count * i / pieces;
      send(0, Piece{first, count * (i + 1) / pieces - first, {}});
    }
    return;
  }
  std::vector<Buffer<uint32_t>> positions(servers);
  for (auto& of_server : positions) of_server.reserve(std::min(most, count * 9 / 8 / servers + 16));
  auto flush = [&](uint32_t server) {
    const size_t size = positions[server].size();
    if (size) send(server, Piece{0, size, std::exchange(positions[server], {})});
  };
  for (size_t i = 0; i < count; ++i) {
    const uint32_t server = ServerOf(keys[i], servers);
    positions[server].push_back(static_cast<uint32_t>(i));
    if (positions[server].size() == most) flush(server);
  }
  for (size_t server = 0; server < servers; ++server) flush(server);
}

// What the requests of one pull share. They may outlive the caller's buffers, so they check.
struct Gathering {
  std::shared_ptr<Channel> channel;
  Buffer<uint64_t> keys;
  PullOptions options;
  size_t width;

  std::mutex mutex;
  std::condition_variable changed;
  float* rows;  // null once the caller has gone
  size_t outstanding = 0, writing = 0;
  // The oldest: rows from before a load must not be pushed after it.
  uint64_t generation = ~uint64_t{0};
  int64_t held = 0;
  std::exception_ptr failure;
};

class PullRpc : public Rpc {
 public:
  PullRpc(std::shared_ptr<Gathering> all, Piece piece)
      : all_(std::move(all)), piece_(std::move(piece)) {}

  FrameHeader::Kind kind() const override { return FrameHeader::kPull; }
  size_t Write(char* out) const override {
    return WritePullRequest(envelope, all_->options, all_->keys.data(), piece_, out);
  }

  void Succeed(std::string_view response) override {
    if (all_->options.uncommitted) all_->channel->NoteUncommittedRead(envelope);
    std::unique_lock lock(all_->mutex);
    float* const rows = all_->rows;
    if (!rows) return;
    ++all_->writing;
    lock.unlock();
    PullResult result{~uint64_t{0}};
    try {
      result = ReadPullResponse(response, all_->width, piece_, rows);
    } catch (const Error& error) {
      Fail(error);
    }
    lock.lock();
    all_->generation = std::min(all_->generation, result.generation);
    all_->held = std::max(all_->held, result.held);
    --all_->writing;
    --all_->outstanding;
    lock.unlock();
    all_->changed.notify_all();
  }

  void Fail(const Error& error) override {
    std::lock_guard lock(all_->mutex);
    if (!all_->failure) all_->failure = std::make_exception_ptr(error);
    all_->changed.notify_all();
  }

 private:
  const std::shared_ptr<Gathering> all_;
  const Piece piece_;
};

struct RemotePull : PendingPull {
  int64_t held() const override { return all->held; }

  ~RemotePull() override {
    std::unique_lock lock(all->mutex);
    all->rows = nullptr;
    all->changed.wait(lock, [&] { return all->writing == 0; });
  }

  uint64_t Wait() override {
    if (const Bundle* bundle = Bundle::Current()) {
      if (const auto rpc = last.lock(); rpc && bundle->Holds(*rpc)) {
        Fail(Code::kFailedPrecondition, "a pull cannot be waited for before its bundle is sent");
      }
    }
    std::unique_lock lock(all->mutex);
    const uint64_t seen = all->channel->interruptions();
    auto ended = [&] { return all->outstanding == 0 || all->failure; };
    // By the system's clock, whose timed wait ThreadSanitizer understands in every libstdc++.
    while (!all->changed.wait_until(lock, std::chrono::system_clock::now() + kGlance, ended)) {
      all->channel->CheckInterruptions(seen);
    }
    if (all->failure) std::rethrow_exception(all->failure);
    return all->generation;
  }

  std::weak_ptr<Rpc> last;
  const std::shared_ptr<Gathering> all = std::make_shared<Gathering>();
};

class RemoteTransport : public Transport, public std::enable_shared_from_this<RemoteTransport> {
 public:
  RemoteTransport(std::shared_ptr<Channel> channel, uint64_t id, std::string name, size_t width)
      : channel_(std::move(channel)), id_(id), name_(std::move(name)), width_(width) {}

  std::unique_ptr<PendingPull> StartPull(const uint64_t* keys, size_t count, PullOptions options,
                                         float* rows) override {
    auto pull = std::make_unique<RemotePull>();
    Gathering& all = *pull->all;
    all.channel = channel_;
    all.keys.resize(count);
    std::copy_n(keys, count, all.keys.data());
    all.options = options;
    all.width = width_ + 2 * options.with_counts;
    all.rows = rows;
    if (count == 0) all.generation = generation();
    Split(keys, count, channel_->servers(), width_, [&](uint32_t server, Piece piece) {
      {
        std::lock_guard lock(all.mutex);
        ++all.outstanding;
      }
      const size_t size = piece.count;
      auto rpc = Address(std::make_shared<PullRpc>(pull->all, std::move(piece)), server);
      pull->last = rpc;
      Send(std::move(rpc), size, 0);
    });
    return pull;
  }

  void Push(std::shared_ptr<const OwnedUpdate> update) override {
    const uint64_t seen = channel_->interruptions();
    Queue(update, seen);
    if (!Bundle::Current()) channel_->CheckInterruptions(seen);
  }

  void AwaitReadPushes() override { channel_->AwaitReadPushes(); }
  void Drain() override { channel_->Drain(id_); }

 private:
  void Queue(const std::shared_ptr<const OwnedUpdate>& update, uint64_t seen) {
    const auto& keys = update->keys;
    const size_t servers = channel_->servers();
    const bool is_part = update->replica.size > 1;
    std::vector<std::vector<Piece>> pieces(servers);
    auto keep = [&](uint32_t server, Piece piece) { pieces[server].push_back(std::move(piece)); };
    Split(keys.data(), keys.size(), servers, width_, keep, is_part ? kPartBytes : kRequestBytes);

    const auto outcome = std::make_shared<PushOutcome>(name_, keys.size());
    std::vector<std::shared_ptr<Rpc>> requests;
    for (uint32_t server = 0; server < servers; ++server) {
      // In a synchronous step the server waits for everyone, and a decay is of all rows.
      if ((is_part || update->header.halvings) && pieces[server].empty())
        pieces[server].emplace_back();
      ReplicaPart replica = update->replica;
      size_t undecided = 0;
      for (Piece& piece : pieces[server]) {
        replica.more = is_part && &piece != &pieces[server].back();
        undecided += piece.count;
        const size_t decides = replica.more ? 0 : std::exchange(undecided, 0);
        outcome->Expect();
        requests.push_back(Address(std::make_shared<PushRpc>(shared_from_this(), update, outcome,
                                                             std::move(piece), replica, decides),
                                   server));
        ++replica.piece;
      }
    }
    // A server's first piece, then the next's: one full window must not keep the others waiting.
    std::stable_sort(requests.begin(), requests.end(), [](const auto& a, const auto& b) {
      return static_cast<PushRpc&>(*a).number() < static_cast<PushRpc&>(*b).number();
    });
    for (const auto& request : requests)
      Send(request, static_cast<PushRpc&>(*request).keys(), seen);
  }

  void Send(std::shared_ptr<Rpc> rpc, size_t keys, uint64_t seen) {
    if (Bundle* bundle = Bundle::Current()) {
      return bundle->Hold(channel_, std::move(rpc), keys * BytesPerKey(width_));
    }
    channel_->Send({std::move(rpc)}, seen);
  }

  class PushRpc : public Rpc {
   public:
    // Its answer tells what became of `decides` keys.
    PushRpc(std::shared_ptr<RemoteTransport> sender, std::shared_ptr<const OwnedUpdate> update,
            std::shared_ptr<PushOutcome> outcome, Piece piece, const ReplicaPart& replica,
            size_t decides)
        : sender_(std::move(sender)),
          update_(std::move(update)),
          outcome_(std::move(outcome)),
          piece_(std::move(piece)),
          replica_(replica),
          decides_(decides) {}

    uint32_t number() const { return replica_.piece; }
    size_t keys() const { return piece_.count; }
    FrameHeader::Kind kind() const override { return FrameHeader::kPush; }
    bool can_wait() const override { return replica_.size <= 1; }
    size_t Write(char* out) const override {
      Update update = update_->view();
      if (number() > 0) update.header.halvings = {};  // a server's first piece has brought them
      return WritePushRequest(envelope, update, sender_->width_, piece_, out, replica_);
    }
    std::string_view LsnIn(std::string_view response) const override { return response; }
    void Succeed(std::string_view) override { End(nullptr); }
    void Fail(const Error& error) override {
      NoteFailedAttempt({int(error.code())});
      End(&error);
    }
    void NoteFailedAttempt(const Status& status) override { is_in_doubt_ |= !IsRefusal(status); }

   private:
    void End(const Error* error) {
      if (const std::optional<Error> failure = outcome_->Note(decides_, error, is_in_doubt_)) {
        sender_->NoteFailedPush(std::make_exception_ptr(*failure));
      }
      sender_->channel_->Settle(envelope);
    }

    const std::shared_ptr<RemoteTransport> sender_;
    const std::shared_ptr<const OwnedUpdate> update_;
    const std::shared_ptr<PushOutcome> outcome_;
    const Piece piece_;
    const ReplicaPart replica_;
    const size_t decides_;
    bool is_in_doubt_ = false;
  };

  std::shared_ptr<Rpc> Address(std::shared_ptr<Rpc> rpc, uint32_t server) const {
    rpc->envelope = {id_, name_, server};
    return rpc;
  }

  const std::shared_ptr<Channel> channel_;
  const uint64_t id_;
  const std::string name_;
  const size_t width_;
};

}  // namespace

std::shared_ptr<Transport> MakeRemoteTransport(std::shared_ptr<Channel> channel, uint64_t table_id,
                                               std::string table_name, size_t width) {
  return std::make_shared<RemoteTransport>(std::move(channel), table_id, std::move(table_name),
                                           width);
}

}  // namespace tf_ps
