#ifndef CC_TABLE_TABLE_H_
#define CC_TABLE_TABLE_H_

#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <shared_mutex>
#include <string>

#include "cc/table/rows/rows.h"

namespace tf_ps {

struct PullOptions {
  bool training = false;     // what has no row yet reads as its initial value, not as zeros
  bool with_counts = false;  // show and click come before the weights
  // A server may answer once the earlier pushes are applied, while it is still journaling them.
  bool uncommitted = false;
};

struct UpdateHeader {
  uint64_t generation = 0;
  uint64_t step = 0;  // feeds the random draws
  float learning_rate = 0, wide_learning_rate = 0;
  Halvings halvings = {};  // of every row's weights, before the update
};

// A view of one push.
struct Update {
  UpdateHeader header;
  size_t count = 0;
  const uint64_t* keys = nullptr;
  const float* gradients = nullptr;  // [count, width], or null to count only
  const float* counts = nullptr;     // [count, 2]: show, click
  const int32_t* slots = nullptr;    // may be null
};

// The square of anything larger overflows the optimisers' state.
constexpr float kLargestGradient = 1e18f;

// Whether every value is within kLargestGradient of zero, which NaN is not.
bool AllFinite(const float* values, size_t count);

// Throws unless both are finite and not negative.
void CheckHalvings(Halvings halvings, const std::string& table);

// Throws unless the learning rates, halvings, shows and clicks are finite and not negative.
void CheckRatesAndCounts(const Update& update, const std::string& table);

// What a pull can read. Thread-safe.
class RowSource {
 public:
  virtual ~RowSource() = default;
  virtual size_t width() const = 0;
  // Writes [count, 2 * with_counts + width] floats, changes nothing, and returns the generation.
  virtual uint64_t Pull(const uint64_t* keys, size_t count, PullOptions options,
                        float* out) const = 0;
};

// A collision-free table of rows under uint64 keys. Every method is thread-safe, and a row is never
// seen half updated.
class Table final : public RowSource {
 public:
  enum class State { kReady, kLoading, kIncomplete };

  struct View {
    std::shared_ptr<const Config> config;
    std::shared_ptr<Rows> rows;
  };

  // With the same `salt` a scan has the same order, so that its cursor outlasts a restart. Tables
  // that may be copied into each other need different ones.
  Table(std::string name, const Settings& settings, uint64_t salt = std::random_device()());

  const std::string& name() const { return name_; }
  Settings settings() const;
  State state() const;

  // The schema must stay the same.
  void SetPolicy(const Settings& settings);
  // It changes no value. Without a limit, rows that are on disk come back as they are used.
  void SetTiering(const Tiering& tiering);

  size_t width() const override { return settings().width(); }
  uint64_t Pull(const uint64_t* keys, size_t count, PullOptions options, float* out) const override;

  // Throws, and changes nothing, if the update is from another generation.
  void Push(const Update& update);

  // Drops every row. With `loading`, pulls throw kUnavailable until EndLoad. A snapshot gives the
  // `salt` that its rows had. The decay's clock starts at `halvings`.
  void Reset(uint64_t generation, bool loading, Halvings halvings = {},
             std::optional<uint64_t> salt = {});
  // After a load that was not `complete`, the table refuses requests until the next Reset.
  void EndLoad(bool complete, uint64_t step);

  // Becomes ready, with rows that another table of the same schema has built.
  void Adopt(std::shared_ptr<Rows> rows);
  // Waits for the pulls under way, and holds back new ones while the lock lives.
  std::unique_lock<std::shared_mutex> HoldPulls();

  // The table as it is now. Throws while it is loading or half loaded, unless `any_state`.
  View view(bool any_state = false) const;
  // The same, for work that spans several calls. Throws if the table has left `generation`.
  View ViewOf(uint64_t generation, bool any_state) const;

 private:
  void ConfigureTier();

  const std::string name_;
  const uint64_t salt_;
  mutable std::mutex mutex_;
  // Pulls pass the turnstile to reach the gate, or a stream of them would never let it close.
  mutable std::mutex turnstile_;
  mutable std::shared_mutex gate_;
  View view_;
  Tiering tiering_;
  State state_ = State::kReady;
};

}  // namespace tf_ps

#endif  // CC_TABLE_TABLE_H_
