#ifndef CC_SERVER_REQUEST_STATS_H_
#define CC_SERVER_REQUEST_STATS_H_

#include <array>
#include <map>
#include <mutex>
#include <string>

namespace tf_ps {

// Counts of the requests that have ended, for Prometheus. Thread-safe.
class RequestStats {
 public:
  static constexpr std::array kBoundsInSeconds = {1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3,
                                                  0.01, 0.025,  0.05, 0.1,  0.25,   0.5,
                                                  1.0,  2.5,    5.0,  10.0, 25.0,   50.0};

  struct OfMethod {
    std::map<int, uint64_t> alone, bundled;  // by gRPC's status code
    // Of those that came alone: how many took up to each bound and more than the one before.
    std::array<uint64_t, kBoundsInSeconds.size() + 1> buckets{};
    double seconds = 0;
  };

  void Count(const std::string& method, int code, double seconds) {
    size_t bucket = 0;
    while (bucket < kBoundsInSeconds.size() && seconds > kBoundsInSeconds[bucket]) ++bucket;
    std::lock_guard lock(mutex_);
    OfMethod& counts = methods_[method];
    ++counts.alone[code], ++counts.buckets[bucket], counts.seconds += seconds;
  }

  void CountBundled(const std::string& method, int code) {
    std::lock_guard lock(mutex_);
    ++methods_[method].bundled[code];
  }

  std::map<std::string, OfMethod> Read() {
    std::lock_guard lock(mutex_);
    return methods_;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, OfMethod> methods_;
};

}  // namespace tf_ps

#endif  // CC_SERVER_REQUEST_STATS_H_
