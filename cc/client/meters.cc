#include "cc/client/meters.h"

#include <atomic>
#include <chrono>

namespace tf_ps {
namespace {

std::atomic<int64_t> sums[kMeterNames.size()];

}  // namespace

int64_t Nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void AddTo(Meter meter, int64_t amount) {
  sums[static_cast<size_t>(meter)].fetch_add(amount, std::memory_order_relaxed);
}

int64_t ValueOf(Meter meter) {
  return sums[static_cast<size_t>(meter)].load(std::memory_order_relaxed);
}

}  // namespace tf_ps
