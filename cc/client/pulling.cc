#include "cc/client/pulling.h"

#include <algorithm>

#include "cc/base/meters.h"
#include "cc/base/parallel.h"
#include "cc/net/bundle.h"

namespace tf_ps {
namespace {

// Below this, waking a helper costs more than it saves.
constexpr size_t kIdsWorthSharing = 8192, kKeysWorthSharing = 2048;

struct Progress {
  std::optional<KeySet> keys;  // unless these very ids were prefetched
  std::shared_ptr<PrefetchedBatch> prefetched;
  std::unique_ptr<PendingPull> pull;

  const KeySet& distinct() const { return keys ? *keys : prefetched->keys; }
  bool is_started() const { return prefetched || pull; }
};

bool IsCurrent(TableClient& table, const std::shared_ptr<PrefetchedBatch>& batch) {
  return batch && table.Await(*batch->pull) == table.transport().generation();
}

void TakeExactBatch(PullTask& task, Progress& progress) {
  TableClient& table = *task.table;
  auto batch = table.prefetched.TakeExact(task.ids, task.count, task.options.with_counts,
                                          table.transport().steps);
  if (IsCurrent(table, batch)) progress.prefetched = std::move(batch);
}

// As a global batch has all the keys of a replica's.
void CopyFromCoveringBatch(PullTask& task, Progress& progress) {
  TableClient& table = *task.table;
  const KeySet& keys = *progress.keys;
  Buffer<int32_t> numbers;
  auto batch = table.prefetched.FindCovering(keys.keys(), keys.size(), task.options.with_counts,
                                             table.transport().steps, numbers);
  if (!IsCurrent(table, batch)) return;
  const size_t weights = table.settings().width();
  const size_t width = weights + 2 * task.options.with_counts;
  const size_t stride = weights + 2 * batch->with_counts;
  for (size_t i = 0; i < keys.size(); ++i) {
    std::copy_n(&batch->rows[(numbers[i] + size_t{1}) * stride - width], width,
                task.rows + i * width);
  }
  progress.prefetched = std::move(batch);
}

void Prepare(PullTask& task, Progress& progress) {
  TableClient& table = *task.table;
  const KeySet& keys = progress.distinct();
  std::copy_n(keys.keys(), keys.size(), task.keys);
  const size_t columns = table.settings().width() + 2 * task.options.with_counts;
  AddTo(Meter::kKeys, keys.size());
  AddTo(Meter::kPulledBytes, keys.size() * (sizeof(uint64_t) + columns * sizeof(float)));

  if (const auto& batch = progress.prefetched) {
    std::copy(batch->index.begin(), batch->index.end(), task.index);
    std::copy(batch->rows.begin(), batch->rows.end(), task.rows);
  } else if (task.options.training) {
    if (task.options.with_counts) table.trains_with_counts = true;
    CopyFromCoveringBatch(task, progress);
  }
  if (progress.prefetched) ++table.prefetch_hits;
}

void Start(const PullTask& task, Progress& progress) {
  if (progress.is_started()) return;
  const KeySet& keys = *progress.keys;
  progress.pull =
      task.table->transport().StartPull(keys.keys(), keys.size(), task.options, task.rows);
}

}  // namespace

void PullAll(std::vector<PullTask>& tasks, const std::function<void()>& allocate) {
  const int64_t began = Nanoseconds();
  std::vector<Progress> progress(tasks.size());
  std::vector<size_t> ids;
  for (size_t i = 0; i < tasks.size(); ++i) {
    tasks[i].table->transport().RaiseFailedPush();
    if (tasks[i].options.training) TakeExactBatch(tasks[i], progress[i]);
    ids.push_back(tasks[i].count);
  }

  const int64_t dedup_began = Nanoseconds();
  ParallelForTasks(ids, kIdsWorthSharing, [&](size_t i) {
    if (progress[i].prefetched) return;
    progress[i].keys = tasks[i].table->Distinct(tasks[i].ids, tasks[i].count, tasks[i].index);
  });
  const int64_t dedup = Nanoseconds() - dedup_began;
  for (size_t i = 0; i < tasks.size(); ++i) tasks[i].distinct = progress[i].distinct().size();
  allocate();

  Bundle bundle;
  std::vector<size_t> embedded_keys(tasks.size());
  for (size_t i = 0; i < tasks.size(); ++i) {
    Prepare(tasks[i], progress[i]);
    if (!tasks[i].table->transport().is_embedded()) Start(tasks[i], progress[i]);
    if (!progress[i].is_started()) embedded_keys[i] = progress[i].keys->size();
  }
  bundle.Send();
  ParallelForTasks(embedded_keys, kKeysWorthSharing,
                   [&](size_t i) { Start(tasks[i], progress[i]); });
  int64_t held = 0;
  for (size_t i = 0; i < tasks.size(); ++i) {
    PendingPull& pull = *(progress[i].pull ? progress[i].pull : progress[i].prefetched->pull);
    tasks[i].generation = tasks[i].table->Await(pull);
    held = std::max(held, pull.held());
  }

  const int64_t spent = Nanoseconds() - began - dedup;
  AddTo(Meter::kDedup, dedup);
  AddTo(Meter::kWaitForPush, std::min(held, spent));
  AddTo(Meter::kPull, spent - std::min(held, spent));
}

void PrefetchAll(const std::vector<PrefetchTask>& tasks, uint64_t max_staleness) {
  std::vector<std::shared_ptr<PrefetchedBatch>> batches;
  Bundle bundle;
  for (const auto& [table, ids, count] : tasks) {
    Buffer<int32_t> index(count);
    KeySet keys = table->Distinct(ids, count, index.data());
    // The step is read before the pull starts, so the rows are at least this fresh.
    PrefetchedBatch& batch = *batches.emplace_back(
        new PrefetchedBatch{Buffer<uint64_t>(ids, ids + count), std::move(index), std::move(keys),
                            table->trains_with_counts, table->transport().steps + max_staleness});
    batch.rows.resize(batch.keys.size() * (table->settings().width() + 2 * batch.with_counts));
    batch.pull = table->transport().StartPull(batch.keys.keys(), batch.keys.size(),
                                              {true, batch.with_counts}, batch.rows.data());
  }
  bundle.Send();
  for (size_t i = 0; i < tasks.size(); ++i) {
    auto is_same = [&](const PrefetchTask& task) { return task.table == tasks[i].table; };
    const size_t features = std::count_if(tasks.begin(), tasks.end(), is_same);
    tasks[i].table->prefetched.Add(std::move(batches[i]), (max_staleness + 2) * features);
  }
}

}  // namespace tf_ps
