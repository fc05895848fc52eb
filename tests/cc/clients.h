// What the tests of clients and of servers share.
#ifndef TESTS_CC_CLIENTS_H_
#define TESTS_CC_CLIENTS_H_

#include <doctest/doctest.h>

#include <thread>

#include "cc/client/pulling.h"
#include "cc/net/rpc.h"

namespace tf_ps {

inline Settings OneWeight() {
  Settings settings;
  settings.dim = 1;
  return settings;
}

inline std::string Encode(const Rpc& rpc) {
  std::string message(rpc.Write(nullptr), '\0');
  rpc.Write(message.data());
  return message;
}

inline void AddOne(TableClient& client, const std::vector<uint64_t>& keys) {
  const std::vector<float> gradients(keys.size(), -1), counts(2 * keys.size(), 1);
  client.Push({{keys.size(), keys.data(), gradients.data(), 1, counts.data()}}, {});
}

// Each of three threads adds one to its own keys, and must read that back at once.
inline void CheckThatWritesAreRead(std::shared_ptr<Transport> transport) {
  const auto shared = std::make_shared<TableClient>("t", OneWeight(), transport);
  TableClient& client = *shared;
  client.SetPolicy(OneWeight(), {1, 0}, {1, 0});
  std::atomic<int> wrong = 0;
  std::vector<std::thread> threads;
  for (uint64_t thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&, thread] {
      std::vector<uint64_t> keys(5000);
      for (size_t i = 0; i < keys.size(); ++i) keys[i] = 3 * i + thread + 1;
      std::vector<float> rows(keys.size());
      for (int step = 1; step <= 8; ++step) {
        PrefetchAll({{shared, keys.data(), keys.size()}}, 0);  // abandoned while under way
        AddOne(client, keys);
        PullOptions options;
        options.uncommitted = step % 2;
        client.Lookup(keys.data(), keys.size(), options, rows.data());
        wrong += rows != std::vector<float>(keys.size(), step);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
}

}  // namespace tf_ps

#endif  // TESTS_CC_CLIENTS_H_
