#include "cc/socket/all_reduce.h"

#include <doctest/doctest.h>
#include <sys/socket.h>

#include <future>
#include <random>
#include <set>

namespace tf_ps {
namespace {

class Workers {
 public:
  explicit Workers(size_t size) {
    std::vector<AllReduce::Pipes> pipes(size);
    for (size_t rank = 0; rank < size; ++rank) {
      for (const size_t partner : AllReduce::PartnersOf(rank, size)) {
        if (partner < rank) continue;
        int ends[2];
        REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
        pipes[rank][partner] = PipeOn(ends[0]), pipes[partner][rank] = PipeOn(ends[1]);
      }
      all_.emplace_back(rank, size, pipes[rank]);
    }
  }

  // Calls `work(rank, all_reduce)` for all of them at once.
  template <class Work>
  auto Each(Work work) {
    using Result = decltype(work(0, all_[0]));
    std::vector<std::future<Result>> running;
    for (size_t rank = 0; rank < all_.size(); ++rank) {
      running.push_back(std::async(std::launch::async, work, rank, std::ref(all_[rank])));
    }
    std::vector<Result> results;
    for (auto& each : running) results.push_back(each.get());
    return results;
  }

 private:
  static std::shared_ptr<Pipe> PipeOn(int socket) {
    return std::make_shared<Pipe>(std::make_unique<Stream>(Descriptor(socket), nullptr));
  }

  std::deque<AllReduce> all_;
};

template <class T>
std::vector<T> Drawn(size_t rank, size_t count) {
  std::mt19937_64 random(rank);
  std::vector<T> values(count);
  for (T& value : values) value = T(int64_t(random()) >> 8) / (std::is_integral_v<T> ? 1 : T(7e16));
  return values;
}

template <class Work>
Code CodeOf(Work work) {
  try {
    work();
    return Code();
  } catch (const Error& error) {
    return error.code();
  }
}

TEST_CASE_TEMPLATE("any number of workers get their sum, all with the same bits", T, float, double,
                   int64_t) {
  for (const size_t size : {1, 2, 3, 4, 5, 7, 8, 13}) {
    Workers workers(size);
    for (const size_t count : {0, 1, 3, 101, 70'001}) {
      const auto sums = workers.Each([&](size_t rank, AllReduce& all_reduce) {
        std::vector<T> values = Drawn<T>(rank, count);
        all_reduce.Sum(values.data(), count);
        return values;
      });
      std::vector<T> left = sums[0];
      for (size_t rank = 0; rank < size; ++rank) {
        CHECK(sums[rank] == sums[0]);
        const std::vector<T> own = Drawn<T>(rank, count);
        for (size_t i = 0; i < count; ++i) left[i] -= own[i];
      }
      const T rounding = 100 * std::numeric_limits<T>::epsilon();
      CHECK(std::all_of(left.begin(), left.end(), [&](T x) { return std::abs(x) <= rounding; }));
    }
  }
}

TEST_CASE("if one worker ends, or adds up something else, none gets a sum or waits for ever") {
  enum Fault { kEnds, kOneValueMore, kOtherType };
  for (const Fault fault : {kEnds, kOneValueMore, kOtherType}) {
    for (size_t odd = 0; odd < 6; ++odd) {
      const auto codes = Workers(6).Each([&](size_t rank, AllReduce& all_reduce) {
        double reals[9] = {};
        int64_t integers[8] = {};
        return CodeOf([&] {
          if (rank == odd && fault == kEnds) all_reduce.Close();
          if (rank == odd && fault == kOtherType) {
            all_reduce.Sum(integers, 8);
          } else {
            all_reduce.Sum(reals, 8 + (rank == odd && fault == kOneValueMore));
          }
        });
      });
      const auto told = std::count(codes.begin(), codes.end(), Code::kInvalidArgument);
      CHECK(told + std::count(codes.begin(), codes.end(), Code::kAborted) == 6);
      CHECK((told > 0) == (fault != kEnds));
    }
  }
}

TEST_CASE("a worker may end as soon as it has its sum") {
  constexpr size_t kCount = 2 << 20;  // far more than a socket holds
  const auto sums = Workers(3).Each([](size_t, AllReduce& all_reduce) {
    std::vector<float> values(kCount, 1);
    all_reduce.Sum(values.data(), kCount);
    all_reduce.Close();
    return values;
  });
  for (const auto& sum : sums) CHECK(sum == std::vector<float>(kCount, 3));
}

TEST_CASE("two threads of a worker that add up at once are refused") {
  Workers(2).Each([](size_t rank, AllReduce& all_reduce) {
    if (rank == 1) return 0;  // so that the first sum waits
    auto sum = [&] {
      float value = 1;
      return CodeOf([&] { all_reduce.Sum(&value, 1); });
    };
    auto other = std::async(std::launch::async, sum);
    CHECK(std::set{sum(), other.get()} == std::set{Code::kInvalidArgument, Code::kAborted});
    return 0;
  });
}

}  // namespace
}  // namespace tf_ps
