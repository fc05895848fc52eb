#include "cc/client/table_client.h"

#include <algorithm>
#include <cmath>

#include "cc/base/meters.h"
#include "cc/base/parallel.h"
#include "cc/net/bundle.h"

namespace tf_ps {
namespace {

// Below this, waking a helper costs more than it saves.
constexpr size_t kKeysWorthSharing = 4096;

// A transport lets go of an update when it has been applied.
struct MeteredUpdate : OwnedUpdate {
  PushInFlight in_flight;
};

}  // namespace

TableClient::TableClient(std::string name, const Settings& settings,
                         std::shared_ptr<Transport> transport)
    : name_(std::move(name)), transport_(std::move(transport)), settings_(settings) {}

Settings TableClient::settings() const {
  std::lock_guard lock(mutex_);
  return settings_;
}

void TableClient::SetPolicy(const Settings& settings, Rate rate, Rate wide_rate) {
  std::lock_guard lock(mutex_);
  Require(settings.dim == settings_.dim && settings.wide == settings_.wide,
          "a change of policy cannot change the width of table '", name_, "'");
  settings_ = settings;
  rate_ = rate;
  wide_rate_ = wide_rate;
}

KeySet TableClient::Distinct(const uint64_t* ids, size_t count, int32_t* index) {
  const Settings now = settings();
  KeySet keys(now.has_padding ? std::optional(now.padding_id) : std::nullopt,
              std::min(count, most_distinct_ * 9 / 8));
  keys.Add(ids, count, index);
  // Of late: features that share the table may differ much in size.
  most_distinct_ = std::max(keys.size(), most_distinct_ - most_distinct_ / 64);
  return keys;
}

uint64_t TableClient::Await(PendingPull& pull) {
  uint64_t generation;
  try {
    generation = pull.Wait();
  } catch (const Error&) {
    transport_->RaiseFailedPush();  // a lost update is the graver news
    throw;
  }
  transport_->NoteGeneration(generation);
  transport_->RaiseFailedPush();
  return generation;
}

void TableClient::Lookup(const uint64_t* ids, size_t count, PullOptions options, float* rows) {
  transport_->RaiseFailedPush();
  Await(*transport_->StartPull(ids, count, options, rows));
  const Settings now = settings();
  const size_t width = now.width() + 2 * options.with_counts;
  for (size_t i = 0; now.has_padding && i < count; ++i) {
    if (ids[i] == now.padding_id) std::fill_n(rows + i * width, width, 0.0f);
  }
}

float TableClient::Choose(Rate set, Rate scheduled) const {
  if (set.schedule == 0) return set.value;
  if (set.schedule != scheduled.schedule) {
    Fail(Code::kFailedPrecondition, "table '", name_,
         "' was given a learning-rate schedule after this step was traced. Call compile() again.");
  }
  return scheduled.value;
}

float TableClient::HalvingsAt(float rate, const OptimizerSettings& optimizer) const {
  if (optimizer.dense_decay == 0) return 0;
  const double share = rate * optimizer.dense_decay;
  Require(share < 1, "table '", name_, "' has a learning rate of ", rate,
          " and a `dense_decay` of ", optimizer.dense_decay,
          ", so a step would take all of every weight. Keep their product below 1.");
  return HalvingsOfStep(share);
}

void TableClient::Push(const std::vector<Contribution>& parts, const PushOptions& options) {
  PushAll({{this, parts, options}});
}

void TableClient::PushAll(const std::vector<PushTask>& tasks) {
  std::vector<size_t> keys;
  for (const PushTask& task : tasks) {
    keys.push_back(0);
    task.table->transport_->RaiseFailedPush();
    for (const Contribution& part : task.parts) keys.back() += part.count;
  }
  const Timed timed(Meter::kPush);
  std::vector<std::shared_ptr<OwnedUpdate>> updates(tasks.size());
  std::atomic<bool> is_finite = true;
  ParallelForTasks(keys, kKeysWorthSharing, [&](size_t i) {
    updates[i] = std::make_shared<MeteredUpdate>();
    if (!tasks[i].table->Prepare(tasks[i], *updates[i])) is_finite = false;
  });
  // By its end a step has the acknowledgements that its lookup did not wait for, and it pushes no
  // gradients of rows whose last update was lost.
  for (const PushTask& task : tasks) {
    task.table->transport_->AwaitReadPushes();
    task.table->transport_->RaiseFailedPush();
  }
  Bundle bundle;
  for (size_t i = 0; i < tasks.size(); ++i) {
    tasks[i].table->Queue(std::move(updates[i]), tasks[i].options.replica, is_finite);
  }
  bundle.Send();
}

bool TableClient::Prepare(const PushTask& task, OwnedUpdate& update) const {
  const PushOptions& options = task.options;
  std::unique_lock lock(mutex_);
  const Settings settings = settings_;
  update.header.learning_rate = Choose(rate_, options.scheduled);
  update.header.wide_learning_rate = Choose(wide_rate_, options.wide_scheduled);
  lock.unlock();
  update.header.generation = options.generation.value_or(transport_->generation());

  Require(options.replica.size == 1 || (settings.optimizer.clipnorm == kInfinity &&
                                        settings.wide_optimizer.clipnorm == kInfinity),
          "table '", name_,
          "' has `clipnorm`, but with several synchronous workers no process "
          "sees a step's whole gradient. Use `clipvalue`.");
  const float loss_scale = options.loss_scale.value_or(1);
  Require(loss_scale > 0 && std::isfinite(loss_scale), "the loss scale for table '", name_, "' is ",
          loss_scale, ". In a loop of your own, state it with `with tf_ps.step(loss_scale=...)`.");
  const bool finite = Merge(settings, task.parts, loss_scale, update) && options.step_is_finite;
  Require(options.loss_scale || finite, "a gradient for table '", name_,
          "' is NaN, infinite or above 1e18, so no row was changed. Look for such values in the "
          "inputs and labels, or lower the learning rate.");
  CheckRatesAndCounts(update.view(), name_);
  update.header.halvings = {
      settings.wide ? HalvingsAt(update.header.wide_learning_rate, settings.wide_optimizer) : 0,
      HalvingsAt(update.header.learning_rate, settings.optimizer)};
  return finite;
}

void TableClient::Queue(std::shared_ptr<OwnedUpdate> update, const ReplicaPart& replica,
                        bool is_finite) {
  if (!is_finite) {
    update->gradients.clear();
    update->header.halvings = {};
    ++skipped_steps;
  }
  if (replica.size > 1) {
    update->replica = replica;
    update->replica.step = transport_->NextStepOf(replica.group);
    update->replica.skipped = !is_finite;
  } else if (update->keys.empty() && !update->header.halvings) {
    return;
  }
  update->header.step = ++transport_->steps;
  const size_t words = update->gradients.size() + update->counts.size() + update->slots.size();
  AddTo(Meter::kPushedBytes, update->keys.size() * sizeof(uint64_t) + words * sizeof(float));
  transport_->Push(std::move(update));
}

}  // namespace tf_ps
