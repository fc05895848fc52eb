#include "cc/base/meters.h"

#include <atomic>
#include <chrono>
#include <mutex>

namespace tf_ps {
namespace {

std::atomic<int64_t> sums[kMeterNames.size()];

std::mutex flight_mutex;
int64_t pushes_in_flight = 0, flight_noted_at = 0;

// Brings the meter up to date, and then changes the number of pushes.
void NoteFlight(int64_t change) {
  std::lock_guard lock(flight_mutex);
  const int64_t now = Nanoseconds();
  if (pushes_in_flight) AddTo(Meter::kPushesInFlight, now - flight_noted_at);
  flight_noted_at = now;
  pushes_in_flight += change;
}

}  // namespace

int64_t Nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void AddTo(Meter meter, int64_t amount) {
  sums[static_cast<size_t>(meter)].fetch_add(amount, std::memory_order_relaxed);
}

int64_t ValueOf(Meter meter) {
  if (meter == Meter::kPushesInFlight) NoteFlight(0);
  return sums[static_cast<size_t>(meter)].load(std::memory_order_relaxed);
}

PushInFlight::PushInFlight() { NoteFlight(1); }
PushInFlight::~PushInFlight() { NoteFlight(-1); }

}  // namespace tf_ps
