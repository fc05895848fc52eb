// Process-wide sums of where training steps spend their time. They are always on: a reading of the
// clock costs some 25 ns, and each op takes a few.
#ifndef CC_BASE_METERS_H_
#define CC_BASE_METERS_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace tf_ps {

enum class Meter {
  // Nanoseconds.
  kRead,
  kStep,
  kDedup,
  kPull,
  kWaitForPush,  // of a pull, for the pushes that it must see
  kFill,
  kFillGradient,
  kPush,
  kPushesInFlight,  // for which there was at least one, from its merge until it was applied
  // Counts.
  kBatches,
  kExamples,
  kKeys,
  kPulledBytes,
  kPushedBytes,
  kActivationBytes,
};

constexpr std::array kMeterNames = {"read",          "step",          "dedup",
                                    "pull",          "wait_for_push", "fill",
                                    "fill_gradient", "push",          "pushes_in_flight",
                                    "batches",       "examples",      "keys",
                                    "pulled_bytes",  "pushed_bytes",  "activation_bytes"};
static_assert(kMeterNames.size() == static_cast<size_t>(Meter::kActivationBytes) + 1);

int64_t Nanoseconds();
void AddTo(Meter meter, int64_t amount);
int64_t ValueOf(Meter meter);

// Adds its own lifetime to a meter.
class Timed {
 public:
  explicit Timed(Meter meter) : meter_(meter), start_(Nanoseconds()) {}
  Timed(const Timed&) = delete;
  ~Timed() { AddTo(meter_, Nanoseconds() - start_); }

 private:
  const Meter meter_;
  const int64_t start_;
};

// Meter::kPushesInFlight runs while any of these is alive.
class PushInFlight {
 public:
  PushInFlight();
  PushInFlight(const PushInFlight&) = delete;
  ~PushInFlight();
};

}  // namespace tf_ps

#endif  // CC_BASE_METERS_H_
