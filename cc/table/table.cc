#include "cc/table/table.h"

#include "cc/table/memory_limit.h"
#include "cc/table/retention.h"
#include "cc/table/tiering/residency.h"
#include "cc/table/tiering/spilling.h"
#include "cc/table/update/admission.h"
#include "cc/table/update/update.h"

namespace tf_ps {
namespace {

// When tiering is turned on. The rest follows in the background.
constexpr size_t kSpilledAtOnce = 32 << 20;

// Gives `use` what writes a key's values from its row, which may be null.
template <class Use>
void WithWriter(const Config& config, size_t dim, PullOptions options, Halvings now, float* rows,
                Use use) {
  const RowLayout layout = config.layout;
  const Precision precision = config.settings.precision;
  const bool wide = config.settings.wide;
  const bool initial =
      options.training && config.settings.admission.kind == Admission::Kind::kAlways;
  const bool decays = bool(now);
  const size_t stride = 2 * options.with_counts + wide + dim;
  use(stride, [&](const Probe& probe, uint64_t, Row* row) {
    const uint64_t key = probe.key;
    const Stage stage = row ? row->stage : Stage::kCounted;
    float* out = rows + probe.position * stride;
    if (options.with_counts) {
      *out++ = row ? CountsIn(*row).show : 0;
      *out++ = row ? CountsIn(*row).click : 0;
    }
    if (wide && stage != Stage::kCounted) {
      *out++ = *row->At<float>(layout.wide);
    } else if (wide) {
      *out++ = initial ? config.InitialWide(key) : 0;
    }
    const float* undecayed = out;
    if (stage == Stage::kFull && decays && precision == Precision::kFloat32) {
      undecayed = row->At<float>(layout.vector);  // a copy would be read before it had landed
    } else if (stage == Stage::kFull) {
      LoadVector(precision, row->At<char>(layout.vector), dim, out);
    } else if (initial) {
      config.InitialVector(key, dim, out);
    } else {
      std::fill_n(out, dim, 0.0f);
    }
    if (decays) {
      const DecayFactors factors(row ? now - StampOf(*row, wide) : now, wide);
      if (wide) Scale(out - 1, 1, factors.wide);
      Scale(undecayed, dim, factors.vector, out);
    }
  });
}

void PullRun(const Config& config, Run run, PullOptions options, Halvings now, float* rows) {
  Vectorised(config.settings.dim, [&](size_t dim) {
    WithWriter(config, dim, options, now, rows, [&](size_t stride, auto write) {
      auto soon = [&](const Probe& probe) {
        PrefetchBytes(rows + probe.position * stride, stride * sizeof(float));
      };
      Walk(run, config.layout.vector_state, soon, write);
    });
  });
}

void PullColdOfRun(const Config& config, Run run, PullOptions options, Halvings now, float* rows) {
  WithWriter(config, config.settings.dim, options, now, rows, [&](size_t, auto write) {
    for (const Probe *first = run.begin(), *end = first; first != run.end(); first = end) {
      std::vector<uint64_t> keys;
      for (; end != run.end() && end->shard == first->shard; ++end) keys.push_back(end->key);
      VisitCold(run.ShardOf(*first), keys, [&](size_t i, Row& row) { write(first[i], 0, &row); });
    }
  });
}

}  // namespace

bool AllFinite(const float* values, size_t count) {
  uint32_t largest = 0;
  Vectorised([&] {
    // As integers, magnitudes keep their order and NaN is above them all.
    uint32_t local = 0;
    for (size_t i = 0; i < count; ++i) {
      local = std::max(local, BitCast<uint32_t>(values[i]) & 0x7FFFFFFF);
    }
    largest = local;
  });
  return largest <= BitCast<uint32_t>(kLargestGradient);
}

void CheckHalvings(Halvings halvings, const std::string& table) {
  for (const double value : {halvings.wide, halvings.vector}) {
    Require(value >= 0 && value <= kLargestGradient, "the halvings of table '", table,
            "' must be from 0 to 1e18, not ", value);
  }
}

void CheckRatesAndCounts(const Update& update, const std::string& table) {
  auto valid = [](float value) { return (value >= 0) & (value <= kLargestGradient); };
  for (const float rate : {update.header.learning_rate, update.header.wide_learning_rate}) {
    Require(valid(rate), "the learning rate of table '", table, "' must be 0 or more, not ", rate);
  }
  CheckHalvings(update.header.halvings, table);
  uint32_t invalid = 0;
  for (size_t i = 0; i < 2 * update.count; ++i) invalid |= !valid(update.counts[i]);
  Require(!invalid, "shows and clicks for table '", table, "' must be finite and not negative");
}

Table::Table(std::string name, const Settings& settings, uint64_t salt)
    : name_(std::move(name)), salt_(Mix(~salt)) {
  Require(settings.dim > 0, "a table's dim must be positive");
  view_.config = std::make_shared<Config>(settings);
  view_.rows = std::make_shared<Rows>(view_.config->layout, 0, Mix(salt_));
}

Settings Table::settings() const { return view(true).config->settings; }

Table::State Table::state() const {
  std::lock_guard lock(mutex_);
  return state_;
}

Table::View Table::view(bool any_state) const {
  std::lock_guard lock(mutex_);
  if (any_state || state_ == State::kReady) return view_;
  if (state_ == State::kLoading) {
    throw Error(Code::kUnavailable, "table '" + name_ + "' is being loaded", Reason::kLoading);
  }
  Fail(Code::kFailedPrecondition, "a load of table '", name_,
       "' failed half way. Load it again, or clear it.");
}

Table::View Table::ViewOf(uint64_t generation, bool any_state) const {
  View now = view(any_state || generation != view(true).rows->generation);
  if (now.rows->generation == generation) return now;
  Fail(Code::kAborted, "table '", name_,
       "' was cleared or loaded after this request was prepared, so it was not applied");
}

void Table::SetPolicy(const Settings& settings) {
  auto config = std::make_shared<const Config>(settings);
  std::lock_guard lock(mutex_);
  Require(std::memcmp(&config->layout, &view_.config->layout, sizeof(RowLayout)) == 0 &&
              settings.dim == view_.config->settings.dim,
          "a change of policy cannot change the rows of table '", name_, "'");
  view_.config = std::move(config);
}

void Table::SetTiering(const Tiering& tiering) {
  std::unique_lock lock(mutex_);
  tiering_ = tiering;
  const std::shared_ptr<Rows> rows = view_.rows;
  ConfigureTier();
  lock.unlock();
  Spill(*rows, kSpilledAtOnce);
}

void Table::ConfigureTier() {
  Tier& tier = view_.rows->tier;
  if (tiering_.memory_bytes != Tiering::kOff && tier.TurnOn()) KeepInBackground(view_.rows);
  tier.Configure(tiering_);
}

uint64_t Table::Pull(const uint64_t* keys, size_t count, PullOptions options, float* out) const {
  std::unique_lock passing(turnstile_);
  const std::shared_lock open(gate_);
  passing.unlock();
  const View now = view();
  Require(now.config->settings.counts || !options.with_counts, "table '", name_,
          "' has counts=False, so it has no shows and clicks to give");
  Residency residency(*now.rows, keys, count, sizeof *keys, Residency::Use::kPull);
  now.rows->ForRunsOf(keys, count, sizeof *keys, [&](Run run) {
    const Halvings clock = now.rows->halvings();
    PullRun(*now.config, run, options, clock, out);
    if (!residency.is_complete()) PullColdOfRun(*now.config, run, options, clock, out);
  });
  residency.End();
  return now.rows->generation;
}

void Table::Push(const Update& update) {
  const View now = ViewOf(update.header.generation, false);
  auto stage_after = [&](const Probe& probe, const Row* row) {
    const float* counts = update.counts + 2 * probe.position;
    return StageAfterPush(now.config->settings, probe.key, row, counts[0], counts[1],
                          update.header.step);
  };
  Residency residency(*now.rows, update.keys, update.count, sizeof *update.keys,
                      Residency::Use::kPush);
  {
    const Reservation room(now, update.keys, update.count, sizeof *update.keys, stage_after);
    if (update.header.halvings) {
      if (!now.rows->halvings()) CheckRoomForStamps(now);
      now.rows->AdvanceClock(update.header.halvings);
    }
    now.rows->ForRunsOf(update.keys, update.count, sizeof *update.keys, [&](Run run) {
      UpdateRun(*now.config, update, now.rows->halvings(), run);
    });
  }
  residency.End();
  uint64_t step = now.rows->step;
  while (step < update.header.step &&
         !now.rows->step.compare_exchange_weak(step, update.header.step)) {
  }
  EnforceBudget(now);
}

void Table::Reset(uint64_t generation, bool loading, Halvings halvings,
                  std::optional<uint64_t> salt) {
  CheckHalvings(halvings, name_);
  auto rows = std::make_shared<Rows>(view(true).config->layout, generation,
                                     salt.value_or(Mix(salt_ + generation)));
  rows->AdvanceClock(halvings);
  std::lock_guard lock(mutex_);
  view_.rows.swap(rows);  // the old rows are freed after the lock is
  ConfigureTier();
  state_ = loading ? State::kLoading : State::kReady;
}

void Table::Adopt(std::shared_ptr<Rows> rows) {
  std::lock_guard lock(mutex_);
  view_.rows.swap(rows);
  ConfigureTier();
  state_ = State::kReady;
}

std::unique_lock<std::shared_mutex> Table::HoldPulls() {
  std::lock_guard passing(turnstile_);
  return std::unique_lock(gate_);
}

void Table::EndLoad(bool complete, uint64_t step) {
  std::lock_guard lock(mutex_);
  view_.rows->step = step;
  state_ = complete ? State::kReady : State::kIncomplete;
}

}  // namespace tf_ps
