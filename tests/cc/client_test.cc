#include <doctest/doctest.h>

#include <future>
#include <map>
#include <random>
#include <thread>

#include "cc/client/embedded_transport.h"
#include "cc/client/pulling.h"
#include "cc/client/table_client.h"
#include "cc/embedding/fill.h"
#include "cc/net/bundle.h"
#include "cc/net/bundle_rpc.h"
#include "cc/net/remote_transport.h"
#include "tests/cc/clients.h"

namespace tf_ps {
namespace {

TEST_CASE("keys are numbered in order of appearance, through growth, without padding") {
  std::mt19937_64 random(1);
  std::vector<uint64_t> ids(50000);
  for (uint64_t& id : ids) id = (random() % 9000) << 40;
  std::vector<int32_t> index(ids.size()), expected;
  KeySet keys(0, 0);
  keys.Add(ids.data(), ids.size(), index.data());
  std::map<uint64_t, int32_t> numbers;
  for (uint64_t id : ids) {
    expected.push_back(id ? numbers.emplace(id, numbers.size()).first->second : kPadding);
  }
  CHECK(index == expected);
  CHECK(keys.Find(ids[9]) == index[9]);
  CHECK(keys.Find(1) == kPadding);
}

TEST_CASE("embedded, a pull sees the queued pushes") {
  CheckThatWritesAreRead(MakeEmbeddedTransport(std::make_shared<Table>("t", OneWeight())));
}

TEST_CASE("through a channel, pushes are numbered without gaps and rows find their places") {
  const auto channel = Channel::Make(2);
  Table tables[] = {{"t", OneWeight()}, {"t", OneWeight()}};
  uint64_t applied[2] = {}, gaps = 0;
  std::thread rpc_thread([&] {
    while (const auto rpc = channel->Take()) {
      const std::string message = Encode(*rpc);
      const uint32_t server = rpc->envelope.server;
      std::string response;
      if (rpc->is_push()) {
        const ReceivedPush push(message);
        gaps += push.envelope.sequence != ++applied[server];
        push.Apply(tables[server], 2);
      } else {
        const ReceivedPull pull(message);
        response.resize(pull.ResponseSize(tables[server]));
        pull.Respond(tables[server], 2, response.data());
      }
      rpc->Succeed(response);
    }
  });
  CheckThatWritesAreRead(MakeRemoteTransport(channel, 1, "t", 1));
  channel->Close();
  rpc_thread.join();
  CHECK(gaps == 0);
  CHECK(applied[1] == 24);
}

TEST_CASE("the pushes of many threads leave a channel in the order of their numbers") {
  const auto channel = Channel::Make(1);
  TableClient client("t", OneWeight(), MakeRemoteTransport(channel, 1, "t", 1));
  constexpr uint64_t kThreads = 8, kPushes = 2000;
  std::vector<std::thread> threads;
  for (uint64_t thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&] {
      for (uint64_t i = 0; i < kPushes; ++i) AddOne(client, {1});
    });
  }
  uint64_t misplaced = 0;
  for (uint64_t next = 1; next <= kThreads * kPushes; ++next) {
    const std::shared_ptr<Rpc> rpc = channel->Take();
    misplaced += rpc->envelope.sequence != next;
    rpc->Succeed("");
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(misplaced == 0);
}

TEST_CASE("a mangled request is applied or refused, and never read out of bounds") {
  const uint64_t keys[] = {1, 2, 3};
  const float values[6] = {};
  const Update update{{}, 3, keys, values, values};
  std::string valid(WritePushRequest({}, update, 1, {0, 3, {}}, nullptr), '\0');
  WritePushRequest({}, update, 1, {0, 3, {}}, valid.data());
  Table table("t", OneWeight());
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < 20000; ++i) {
    // On the heap at its exact size, so that the sanitiser sees one byte too many.
    std::vector<char> message(valid.begin(), valid.end() - (i % 2) * (random() % valid.size()));
    message[random() % message.size()] = random();
    try {
      ReceivedPush({message.data(), message.size()}).Apply(table, 1);
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > 5000);
  CHECK(refused < 20000);
}

// Answers a bundle as a server would. A request's table id is an index into `tables`.
std::string AnswerBundle(std::string_view message, Table* tables) {
  const ReceivedBundle bundle(message);
  BundleResponse response(1, "");
  for (const std::string_view bytes : bundle.pushes) {
    const ReceivedPush push(bytes);
    push.Apply(tables[push.envelope.table_id % 2], 1);
    response.Add({});
  }
  const std::vector<ReceivedPull> pulls(bundle.pulls.begin(), bundle.pulls.end());
  for (const ReceivedPull& pull : pulls) {
    response.Add(pull, {&tables[pull.envelope.table_id % 2], [](const Table*) {}});
  }
  return std::string(ViewOf(response.Write()));
}

struct TwoTables {
  TwoTables() {
    for (TableClient& client : clients) client.SetPolicy(OneWeight(), {1, 0}, {1, 0});
  }
  ~TwoTables() { channel->Close(); }

  std::unique_ptr<PendingPull> StartPull(size_t table) {
    return clients[table].transport().StartPull(keys.data(), keys.size(), {}, rows[table]);
  }

  const std::shared_ptr<Channel> channel = Channel::Make(1);
  Table tables[2] = {{"a", OneWeight()}, {"b", OneWeight()}};
  TableClient clients[2] = {{"a", OneWeight(), MakeRemoteTransport(channel, 0, "a", 1)},
                            {"b", OneWeight(), MakeRemoteTransport(channel, 1, "b", 1)}};
  const std::vector<uint64_t> keys = {1, 2, 3};
  float rows[2][3] = {};
};

TEST_CASE_FIXTURE(TwoTables, "a bundle takes one place in the window, and its keys are aligned") {
  for (int step = 0; step < 8; ++step) {  // with nobody to answer, a full window would block
    Bundle bundle;
    for (int i = 0; i < 100; ++i) AddOne(clients[i % 2], keys);
    bundle.Send();
  }
  uint64_t numbered = 0, aligned = 0;
  for (int step = 0; step < 8; ++step) {
    const auto rpc = channel->Take();
    const std::string message = Encode(*rpc);
    for (const std::string_view push : ReceivedBundle(message).pushes) {
      numbered += ReceivedPush(push).envelope.sequence == numbered + 1;
      for (protobuf::Reader reader(push); reader.Next();) {
        if (reader.field() == 7) aligned += (reader.Bytes().data() - message.data()) % 8 == 0;
      }
    }
    rpc->Succeed(AnswerBundle(message, tables));
  }
  CHECK(numbered == 800);
  CHECK(aligned == 800);
  AddOne(clients[0], keys);
  CHECK(channel->Take()->envelope.settled == 800);
}

TEST_CASE_FIXTURE(TwoTables, "a step pushes nothing if the push that its pull saw is lost") {
  AddOne(clients[0], keys);
  const auto push = channel->Take();
  PullOptions options;
  options.uncommitted = true;
  const auto pull = clients[0].transport().StartPull(keys.data(), keys.size(), options, rows[0]);
  const auto rpc = channel->Take();
  const std::string message = Encode(*rpc);
  const ReceivedPull received(message);
  std::string response(received.ResponseSize(tables[0]), '\0');
  received.Respond(tables[0], 1, response.data());
  rpc->Succeed(response);
  clients[0].Await(*pull);

  auto step = std::async(std::launch::async, [&] { AddOne(clients[0], keys); });
  const auto soon = std::chrono::system_clock::now() + std::chrono::milliseconds(100);
  CHECK(step.wait_until(soon) == std::future_status::timeout);
  push->Fail(Error(Code::kFailedPrecondition, "the disk is full"));
  CHECK_THROWS_WITH(step.get(), doctest::Contains("the disk is full"));
  AddOne(clients[0], keys);
  CHECK(channel->Take()->envelope.sequence == 2);
}

TEST_CASE_FIXTURE(TwoTables, "a bundle that is not sent uses up no number") {
  std::unique_ptr<PendingPull> pull;
  {
    Bundle bundle;
    AddOne(clients[0], keys);
    pull = StartPull(1);
  }
  CHECK_THROWS_AS(pull->Wait(), Error);
  AddOne(clients[0], keys);
  CHECK(channel->Take()->envelope.sequence == 1);
}

TEST_CASE_FIXTURE(TwoTables, "a bundle keeps only what failed, to be sent again") {
  tables[0].Reset(1, true);
  Bundle bundle;
  AddOne(clients[1], keys);
  const auto loading = StartPull(0), ready = StartPull(1);
  bundle.Send();
  const auto rpc = std::static_pointer_cast<BundleRpc>(channel->Take());
  rpc->Succeed(AnswerBundle(Encode(*rpc), tables));
  ready->Wait();
  CHECK(rows[1][2] == 1);
  REQUIRE(rpc->items().size() == 1);
  CHECK(rpc->items()[0].status.code == int(Code::kUnavailable));
  tables[0].EndLoad(true, 0);
  rpc->Succeed(AnswerBundle(Encode(*rpc), tables));
  CHECK(loading->Wait() == 1);
}

TEST_CASE_FIXTURE(TwoTables,
                  "a mangled bundle is answered or refused, and never read out of bounds") {
  Bundle bundle;
  AddOne(clients[0], keys);
  const auto first = StartPull(0), second = StartPull(1);
  bundle.Send();
  const std::string request = Encode(*channel->Take()), response = AnswerBundle(request, tables);
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < 20000; ++i) {
    const std::string& valid = i % 4 < 2 ? request : response;
    std::vector<char> message(valid.begin(), valid.end() - (i % 2) * (random() % valid.size()));
    message[random() % message.size()] = random();
    try {
      if (&valid == &request) AnswerBundle({message.data(), message.size()}, tables);
      if (&valid == &response) ReadBundleResponse({message.data(), message.size()}, 3);
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > 5000);
  CHECK(refused < 20000);
}

TEST_CASE("many features are filled on several threads as each is alone") {
  constexpr size_t kFeatures = 6, kLines = 2000, kDim = 16, kLength = 3, kRows = 50;
  std::mt19937 random(1);
  std::vector<float> rows(kRows * kDim), together(kLines * kFeatures * kDim), alone = together;
  for (float& value : rows) value = Unit(random());
  std::vector<int32_t> index(kFeatures * kLines * kLength);
  for (int32_t& row : index) row = int32_t(random() % (kRows + 1)) - 1;
  std::vector<FillTask> tasks;
  for (size_t i = 0; i < kFeatures; ++i) {
    FillLayout layout;
    layout.dim = kDim, layout.stride = kFeatures * kDim, layout.combiner = Combiner(i % 4);
    const Bags bags{
        &index[i * kLines * kLength], nullptr, kLines * kLength, kLines, nullptr, kLength};
    Fill({{layout, bags, rows.data(), nullptr, &alone[i * kDim], nullptr}});
    tasks.push_back({layout, bags, rows.data(), nullptr, &together[i * kDim], nullptr});
  }
  Fill(tasks);
  CHECK(together == alone);
}

}  // namespace
}  // namespace tf_ps
