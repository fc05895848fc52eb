#include "cc/client/table_client.h"

#include <algorithm>
#include <cmath>

#include "cc/client/meters.h"

namespace tf_ps {
namespace {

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
              std::min(count, last_distinct_ * 9 / 8));
  keys.Add(ids, count, index);
  last_distinct_ = keys.size();
  return keys;
}

uint64_t TableClient::Await(PendingPull& pull) {
  uint64_t epoch;
  try {
    epoch = pull.Wait();
  } catch (const Error&) {
    transport_->RaiseFailedPush();  // a lost update is the graver news
    throw;
  }
  transport_->NoteEpoch(epoch);
  transport_->RaiseFailedPush();
  return epoch;
}

uint64_t TableClient::Finish(PendingPull& pull, int64_t started, size_t keys, PullOptions options) {
  const uint64_t epoch = Await(pull);
  const int64_t spent = Nanoseconds() - started, held = std::clamp<int64_t>(pull.held(), 0, spent);
  const size_t columns = settings().width() + 2 * options.with_counts;
  AddTo(Meter::kPull, spent - held);
  AddTo(Meter::kWaitForPush, held);
  AddTo(Meter::kKeys, keys);
  AddTo(Meter::kPulledBytes, keys * (sizeof(uint64_t) + columns * sizeof(float)));
  return epoch;
}

bool TableClient::IsCurrent(const std::shared_ptr<PrefetchedBatch>& batch) {
  return batch && Await(*batch->pull) == transport_->epoch();
}

uint64_t TableClient::Pull(const uint64_t* ids, size_t count, PullOptions options, int32_t* index,
                           const std::function<Outputs(size_t)>& allocate) {
  transport_->RaiseFailedPush();
  const int64_t started = Nanoseconds();
  auto allocate_for = [&](const KeySet& keys) {
    const Outputs out = allocate(keys.size());
    std::copy_n(keys.keys(), keys.size(), out.keys);
    return out.rows;
  };
  const auto batch = options.training
                         ? prefetched_.TakeExact(ids, count, options.with_counts, transport_->steps)
                         : nullptr;
  if (IsCurrent(batch)) {
    std::copy(batch->index.begin(), batch->index.end(), index);
    std::copy(batch->rows.begin(), batch->rows.end(), allocate_for(batch->keys));
    ++prefetch_hits;
    return Finish(*batch->pull, started, batch->keys.size(), options);
  }
  AddTo(Meter::kPull, Nanoseconds() - started);
  const KeySet keys = Deduplicate(ids, count, index);
  return Fetch(keys.keys(), keys.size(), options, allocate_for(keys));
}

KeySet TableClient::Deduplicate(const uint64_t* ids, size_t count, int32_t* index) {
  const Timed timed(Meter::kDedup);
  return Distinct(ids, count, index);
}

uint64_t TableClient::Fetch(const uint64_t* keys, size_t count, PullOptions options, float* rows) {
  transport_->RaiseFailedPush();
  const int64_t started = Nanoseconds();
  if (options.training && options.with_counts) trains_with_counts_ = true;
  Buffer<int32_t> numbers;
  const auto batch = options.training ? prefetched_.FindCovering(keys, count, options.with_counts,
                                                                 transport_->steps, numbers)
                                      : nullptr;
  if (!IsCurrent(batch)) {
    return Finish(*transport_->StartPull(keys, count, options, rows), started, count, options);
  }
  const size_t weights = settings().width();
  const size_t width = weights + 2 * options.with_counts, stride = weights + 2 * batch->with_counts;
  for (size_t i = 0; i < count; ++i) {
    std::copy_n(&batch->rows[(numbers[i] + size_t{1}) * stride - width], width, rows + i * width);
  }
  ++prefetch_hits;
  return Finish(*batch->pull, started, count, options);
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

void TableClient::Prefetch(const uint64_t* ids, size_t count, uint64_t max_staleness,
                           size_t pulls) {
  Buffer<int32_t> index(count);
  KeySet keys = Distinct(ids, count, index.data());
  // The step is read before the pull starts, so the rows are at least this fresh.
  std::shared_ptr<PrefetchedBatch> batch(
      new PrefetchedBatch{Buffer<uint64_t>(ids, ids + count), std::move(index), std::move(keys),
                          trains_with_counts_, transport_->steps + max_staleness});
  batch->rows.resize(batch->keys.size() * (settings().width() + 2 * batch->with_counts));
  batch->pull = transport_->StartPull(batch->keys.keys(), batch->keys.size(),
                                      {true, batch->with_counts}, batch->rows.data());
  prefetched_.Add(std::move(batch), (max_staleness + 2) * pulls);
}

float TableClient::Choose(Rate set, Rate scheduled) const {
  if (set.schedule == 0) return set.value;
  if (set.schedule != scheduled.schedule) {
    Fail(Code::kFailedPrecondition, "table '", name_,
         "' was given a learning-rate schedule after this step was traced. Call compile() again.");
  }
  return scheduled.value;
}

void TableClient::Push(const std::vector<Contribution>& parts, const PushOptions& options) {
  transport_->RaiseFailedPush();
  const Timed timed(Meter::kPush);
  auto update = std::make_shared<MeteredUpdate>();
  std::unique_lock lock(mutex_);
  const Settings settings = settings_;
  update->header.learning_rate = Choose(rate_, options.scheduled);
  update->header.wide_learning_rate = Choose(wide_rate_, options.wide_scheduled);
  lock.unlock();
  update->header.epoch = options.epoch.value_or(transport_->epoch());

  Require(options.replica.size == 1 || (settings.optimizer.clipnorm == kInfinity &&
                                        settings.wide_optimizer.clipnorm == kInfinity),
          "table '", name_,
          "' has `clipnorm`, but with several synchronous workers no process "
          "sees a step's whole gradient. Use `clipvalue`.");
  const float loss_scale = options.loss_scale.value_or(1);
  Require(loss_scale > 0 && std::isfinite(loss_scale), "the loss scale for table '", name_, "' is ",
          loss_scale, ". In a loop of your own, state it with `with tf_ps.step(loss_scale=...)`.");
  const bool finite = Merge(settings, parts, loss_scale, *update);
  Require(options.loss_scale || (finite && options.step_is_finite), "a gradient for ",
          finite ? "another table in the same step as" : "", finite ? " " : "", "table '", name_,
          "' is NaN, infinite or above 1e18, so no row was changed. Look for such values in the "
          "inputs and labels, or lower the learning rate.");
  CheckRatesAndCounts(update->view(), name_);
  if (!finite || !options.step_is_finite) {
    update->gradients.clear();
    ++skipped_steps;
  }
  if (options.replica.size > 1) {
    update->replica = options.replica;
    update->replica.step = transport_->NextStepOf(options.replica.group);
    update->replica.skipped = !finite || !options.step_is_finite;
  } else if (update->keys.empty()) {
    return;
  }
  update->header.step = ++transport_->steps;
  const size_t words = update->gradients.size() + update->counts.size() + update->slots.size();
  AddTo(Meter::kPushedBytes, update->keys.size() * sizeof(uint64_t) + words * sizeof(float));
  transport_->Push(std::move(update));
}

}  // namespace tf_ps
