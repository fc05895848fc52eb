#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <future>
#include <numeric>
#include <random>

#include "cc/net/remote_transport.h"
#include "cc/server/data_service.h"
#include "cc/server/follower.h"
#include "cc/socket/pipe.h"
#include "cc/table/records.h"
#include "tests/cc/clients.h"

namespace tf_ps {
namespace {

const std::string kGreeting(16, 'g'), kReadKey(16, 'r'), kWriteKey(16, 'w');

// A socket that listens on a free port of loopback.
struct Port {
  Port() {
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof address;
    REQUIRE(bind(listening, reinterpret_cast<sockaddr*>(&address), size) == 0);
    REQUIRE(listen(listening, 64) == 0);
    getsockname(listening, reinterpret_cast<sockaddr*>(&address), &size);
  }

  Descriptor Connect() const {
    Descriptor connected(socket(AF_INET, SOCK_STREAM, 0));
    REQUIRE(connect(connected, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    return connected;
  }

  Descriptor listening{socket(AF_INET, SOCK_STREAM, 0)};
  sockaddr_in address{};
};

// Tables 1 and 2, of one weight, behind a journal and a data port.
struct Server {
  explicit Server(bool has_tls = false) {
    tables->SetPlace(0, 1);
    for (uint64_t id : {1, 2}) tables->Add(id, std::make_shared<Table>("t", OneWeight()));
    journal->SwitchTo(fileno(file.get()), 0);
    Listener::Settings settings{kGreeting, {kReadKey, kWriteKey}, {}};
    if (has_tls) fingerprint = settings.tls.emplace(TlsContext::SelfSigned()).fingerprint();
    service.emplace(std::move(port.listening), settings, 1000);
    Open();
  }

  void Open() {
    dispatcher = std::make_shared<Dispatcher>(tables, journal, std::make_shared<RequestStats>(),
                                              Dispatcher::Limits{4096, 60});
    service->Serve(0, dispatcher);
  }

  std::unique_ptr<Stream> Dial() const {
    return tf_ps::Dial(port.Connect(), {kGreeting, kWriteKey, fingerprint}, 60);
  }

  // As gRPC does. The flag gives up on it.
  auto Start(FrameHeader::Kind kind, std::string_view message, Request::Abandoned abandoned = {}) {
    auto answer = std::make_shared<std::promise<std::pair<Status, Buffer<char>>>>();
    auto reply = [answer](const Status& status, Buffer<char> response) {
      answer->set_value({status, std::move(response)});
    };
    if (!abandoned) abandoned = std::make_shared<std::atomic<bool>>(false);
    auto future = answer->get_future();
    dispatcher->Serve(
        std::make_shared<Request>(Request{kind, Right::kWrite, CopyOf(message), reply, abandoned}));
    return future;
  }

  std::string Rows() const {
    const uint64_t keys[] = {1, 2, 3};
    return ReadRecords(*tables->Get(1), keys, 3, {}) + ReadRecords(*tables->Get(2), keys, 3, {});
  }

  const std::unique_ptr<FILE, int (*)(FILE*)> file{std::tmpfile(), std::fclose};
  const std::shared_ptr<HostedTables> tables = std::make_shared<HostedTables>();
  const std::shared_ptr<Journal> journal =
      std::make_shared<Journal>(tables, "", false, [](const char*, const std::string&) {});
  std::shared_ptr<Dispatcher> dispatcher;
  Port port;
  std::string fingerprint;
  std::optional<DataService> service;
};

// A channel with a data connection, and with threads in the place of gRPC's.
struct Client {
  explicit Client(Server& server) {
    channel->connections().Open(0, server.Dial());
    for (int i = 0; i < 40; ++i) {  // enough that the request which the others wait for gets one
      threads.emplace_back([&] {
        while (const auto rpc = channel->Take()) {
          ++given_back;
          rpc->Succeed(ViewOf(server.Start(rpc->kind(), Encode(*rpc)).get().second));
        }
      });
    }
  }
  ~Client() {
    channel->Close();
    for (std::thread& thread : threads) thread.join();
  }

  const std::shared_ptr<Channel> channel = Channel::Make(1);
  std::vector<std::thread> threads;
  std::atomic<int> given_back = 0;
};

// A push to each table and a pull from each, as the first of a session.
std::string BundleOf(uint64_t session) {
  const uint64_t keys[] = {1, 2, 3};
  const float values[6] = {1, 1, 1, 1, 1, 1};
  const Update update{{0, 1, 1, 1}, 3, keys, values, values};
  return protobuf::Encode([&](protobuf::Writer& writer) {
    for (const bool is_push : {true, false}) {
      for (const uint64_t table : {1, 2}) {
        const Envelope envelope{table, "t", 0, session, table};
        auto write = [&](char* out) {
          return is_push ? WritePushRequest(envelope, update, 1, {0, 3, {}}, out)
                         : WritePullRequest(envelope, {}, keys, {0, 3, {}}, out);
        };
        if (char* room = AddToBundle(writer, is_push, write(nullptr))) write(room);
      }
    }
  });
}

std::string Mangled(std::string text, std::mt19937_64& random) {
  for (int n = random() % 3; n >= 0; --n) {
    text.replace(random() % text.size(), random() % 4 ? 1 : random() % 3, 1, char(random()));
  }
  return text.substr(0, random() % 5 ? text.size() : random() % text.size());
}

TEST_CASE("two clients read their own writes on data connections, with and without TLS") {
  for (const bool has_tls : {false, true}) {
    Server server(has_tls);
    Client first(server), second(server);
    std::thread other(CheckThatWritesAreRead, MakeRemoteTransport(second.channel, 2, "t", 1));
    CheckThatWritesAreRead(MakeRemoteTransport(first.channel, 1, "t", 1));
    other.join();
    CHECK(first.given_back + second.given_back == 0);
    CHECK(server.journal->position() == 48);
  }
}

TEST_CASE("what a data connection holds when it ends goes the other way, and is applied once") {
  Server server(true);
  Client client(server);
  std::atomic<bool> done = false;
  std::thread dropping([&] {
    for (DataConnections& connections = client.channel->connections(); !done;) {
      if (!connections.IsOpen(0)) connections.Open(0, server.Dial());
      if (connections.LongestWait(0)) connections.Drop(0);
      std::this_thread::yield();
    }
  });
  CheckThatWritesAreRead(MakeRemoteTransport(client.channel, 1, "t", 1));
  done = true;
  dropping.join();
  CHECK(client.given_back > 0);
  CHECK(server.journal->position() == 24);
}

TEST_CASE("while a push is being journaled, a step's pull sees it, and all else waits") {
  Server server;
  Client client(server);
  TableClient table("t", OneWeight(), MakeRemoteTransport(client.channel, 1, "t", 1));
  table.SetPolicy(OneWeight(), {1, 0}, {1, 0});
  std::vector<uint64_t> keys(20'000);  // their push does not fit in a pipe
  std::iota(keys.begin(), keys.end(), 1);
  auto read = [&](bool uncommitted) {
    float row;
    PullOptions options;
    options.uncommitted = uncommitted;
    table.Lookup(keys.data(), 1, options, &row);
    return row;
  };
  auto waits = [](const auto& future) {
    const auto soon = std::chrono::system_clock::now() + std::chrono::milliseconds(100);
    return future.wait_until(soon) == std::future_status::timeout;
  };
  int ends[2];
  server.journal->Reserve(4 << 20);
  REQUIRE(pipe(ends) == 0);
  const Descriptor from_journal(ends[0]);
  dup2(Descriptor(ends[1]), fileno(server.file.get()));

  std::unique_lock before_it_is_applied(server.journal->write_lock);
  AddOne(table, keys);
  auto of_step = std::async(std::launch::async, read, true);
  CHECK(waits(of_step));
  auto of_lookup = std::async(std::launch::async, read, false);
  CHECK(waits(of_lookup));
  before_it_is_applied.unlock();
  CHECK(of_step.get() == 1);
  CHECK(read(true) == 1);
  auto next_push = std::async(std::launch::async, [&] { AddOne(table, {2}); });
  CHECK(waits(next_push));
  CHECK(waits(of_lookup));
  CHECK(server.journal->position() == 0);

  for (char bytes[4096]; server.journal->position() < 2;) {
    pollfd readable{from_journal, POLLIN, 0};
    if (poll(&readable, 1, 1) > 0) REQUIRE(::read(from_journal, bytes, sizeof bytes) > 0);
  }
  CHECK(of_lookup.get() == 1);
  table.transport().Drain();
}

TEST_CASE("a backup has the pushes of two clients, and without it none is acknowledged") {
  Server primary, backup;
  const auto backups = primary.journal->BeginTerm({"backup"});
  primary.Open();
  Port port;
  Inbox<std::unique_ptr<Stream>> accepted;
  Listener listener(std::move(port.listening), {kGreeting, {kWriteKey}, {}},
                    [&](auto stream, size_t) { accepted.Put(std::move(stream)); });
  backups->Resume("backup", Dial(port.Connect(), {kGreeting, kWriteKey, ""}, 60), "hello", 0);
  Follower follower(*accepted.Take());
  REQUIRE(follower.ReadHello(60) == "hello");
  std::thread following([&] { follower.Next(*backup.journal, true); });
  {
    Client first(primary), second(primary);
    auto train = [&](Client& client, uint64_t table) {
      TableClient handle("t", OneWeight(), MakeRemoteTransport(client.channel, table, "t", 1));
      handle.SetPolicy(OneWeight(), {1, 0}, {1, 0});
      for (int step = 0; step < 50; ++step) AddOne(handle, {1, 2, 3});
      handle.transport().Drain();
    };
    std::thread other(train, std::ref(second), 2);
    train(first, 1);
    other.join();
  }
  follower.Close();
  following.join();
  CHECK(backup.journal->position() == 100);
  CHECK(backup.Rows() == primary.Rows());

  auto answer = std::async([&] { return primary.Start(FrameHeader::kBundle, BundleOf(9)).get(); });
  while (primary.journal->position() == 100) std::this_thread::yield();
  backups->End(0);
  CHECK(answer.get().first.reason == Reason::kNotPrimary);
}

TEST_CASE("the parts of synchronous workers are applied as one update of each table") {
  constexpr uint32_t kWorkers = 3, kSteps = 5;
  constexpr size_t kKeys = 4000;
  Server server;
  std::atomic<int> wrong = 0;
  auto work = [&](uint32_t rank) {
    Client client(server);
    std::vector<uint64_t> keys(kKeys);
    for (size_t i = 0; i < kKeys; ++i) keys[i] = i + 1;
    const std::vector<float> gradients(kKeys, -1.0f - rank), counts(2 * kKeys, 1);
    PushOptions options;
    options.replica = {7, 0, rank, kWorkers};
    std::deque<TableClient> tables;
    std::vector<TableClient::PushTask> tasks;
    for (uint64_t id : {1, 2}) {
      tables.emplace_back("t", OneWeight(), MakeRemoteTransport(client.channel, id, "t", 1));
      tables.back().SetPolicy(OneWeight(), {1, 0}, {1, 0});
      tasks.push_back(
          {&tables.back(), {{kKeys, keys.data(), gradients.data(), 1, counts.data()}}, options});
    }
    for (uint32_t step = 1; step <= kSteps; ++step) {
      TableClient::PushAll(tasks);
      std::vector<float> rows(kKeys);
      tables[step % 2].Lookup(keys.data(), kKeys, {}, rows.data());
      wrong += rows != std::vector<float>(kKeys, 6 * step);
    }
    for (TableClient& table : tables) table.transport().Drain();
  };
  std::vector<std::thread> workers;
  for (uint32_t rank = 0; rank < kWorkers; ++rank) workers.emplace_back(work, rank);
  for (std::thread& worker : workers) worker.join();
  CHECK(wrong == 0);
  CHECK(server.journal->position() == 2 * kSteps);
}

TEST_CASE("mangled bundles are all answered, and what is not journaled changes no row") {
  Server server;
  std::mt19937_64 random(1);
  const char* asked = std::getenv("TF_PS_FUZZ_ROUNDS");
  const int rounds = asked ? std::atoi(asked) : 20'000;
  const auto abandoned = std::make_shared<std::atomic<bool>>(true);
  std::vector<std::future<std::pair<Status, Buffer<char>>>> answers;
  int unchanged = 0, unjournaled = 0;
  for (int i = 0; i < rounds; ++i) {
    const std::string before = server.Rows();
    const uint64_t position = server.journal->position();
    answers.push_back(
        server.Start(FrameHeader::kBundle, Mangled(BundleOf(random()), random), abandoned));
    const bool has_changed = server.Rows() != before;
    unchanged += !has_changed;
    unjournaled += has_changed && server.journal->position() == position;
  }
  for (auto& answer : answers) answer.wait();
  CHECK(unjournaled == 0);
  CHECK(unchanged > rounds / 3);
  CHECK(unchanged < rounds * 9 / 10);
}

TEST_CASE("nonsense before and after the handshake holds no other client up") {
  for (const bool has_tls : {false, true}) {
    Server server(has_tls);
    std::thread nonsense([&] {
      std::mt19937_64 random(has_tls);
      for (int i = 0; i < 200; ++i) {
        const Envelope envelope{1, "t", 0, random(), random() % 2};
        const uint64_t key = random();
        std::string bytes(
            sizeof(FrameHeader) + WritePullRequest(envelope, {}, &key, {0, 1, {}}, nullptr), 0);
        const FrameHeader header{random(), FrameHeader::kPull,
                                 uint32_t(bytes.size() - sizeof header)};
        std::memcpy(bytes.data(), &header, sizeof header);
        WritePullRequest(envelope, {}, &key, {0, 1, {}}, bytes.data() + sizeof header);
        const std::unique_ptr<Stream> stream =
            i % 2 ? server.Dial() : std::make_unique<Stream>(server.port.Connect(), nullptr);
        Attempt([&] {
          for (int frames = 0; frames < 3; ++frames) stream->Write(Mangled(bytes, random));
          stream->Flush();
        });
      }
    });
    Client client(server);
    CheckThatWritesAreRead(MakeRemoteTransport(client.channel, 1, "t", 1));
    nonsense.join();
    CHECK(client.given_back == 0);
    CHECK(server.journal->position() == 24);
  }
}

TEST_CASE("a loop that has stopped has no thread left that is still ending") {
  static std::atomic<int> started, ended;
  struct SlowToEnd {
    SlowToEnd() { ++started; }
    ~SlowToEnd() { usleep(50'000), ++ended; }
  };
  const auto loop = EventLoop::Make(3);
  for (int i = 0; i < 3; ++i) {
    loop->Post([] {
      thread_local SlowToEnd state;
      while (started < 3) usleep(100);
    });
  }
  while (started < 3) usleep(100);
  loop->Stop();
  CHECK(ended == 3);
}

TEST_CASE("a pipe keeps the order of large and small messages, and needs the key") {
  Port port;
  const TlsContext tls = TlsContext::SelfSigned();
  PipeListener listener(std::move(port.listening), {kGreeting, {kWriteKey}, tls});
  CHECK_THROWS_AS(Dial(port.Connect(), {kGreeting, kWriteKey, std::string(32, 'x')}, 60), Error);
  CHECK(!Pipe(Dial(port.Connect(), {kGreeting, kReadKey, tls.fingerprint()}, 60)).Receive());

  Pipe near(Dial(port.Connect(), {kGreeting, kWriteKey, tls.fingerprint()}, 60));
  auto message = [](int i) { return CopyOf(std::string(i % 10 ? i : 500'000, char(i))); };
  for (int i = 0; i < 100; ++i) near.Send(message(i));
  near.Close(60);
  const std::shared_ptr<Pipe> far = listener.Accept();
  int in_order = 0;
  while (const auto received = far->Receive())
    in_order += ViewOf(*received) == ViewOf(message(in_order));
  CHECK(in_order == 100);
}

}  // namespace
}  // namespace tf_ps
