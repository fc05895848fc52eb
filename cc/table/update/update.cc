#include "cc/table/update/update.h"

#include "cc/table/update/admission.h"

namespace tf_ps {
namespace {

// Collects rows, so that the optimisers run in tight loops over a few that are still in the cache.
class Batch {
 public:
  Batch(const Config& config, const UpdateHeader& header, Halvings now)
      : config_(config),
        layout_(config.layout),
        header_(header),
        now_(now),
        decays_(now),
        dim_(config.settings.dim),
        precision_(config.settings.precision),
        decoded_(precision_ == Precision::kFloat32 ? 0 : kRows * dim_) {}

  // Also when memory runs out for another row, since these have had their counts.
  ~Batch() { Apply(); }

  // Steps the wide weight, if there is one, and the vector if `with_vector`.
  void Add(Row& row, size_t dim, const float* gradient, float show, bool with_vector) {
    const bool wide = config_.settings.wide;
    if (wide) AddWide(row, gradient, show);
    if (with_vector) AddVector(row, gradient + wide, show);
    if (!decays_) return;
    const Halvings stamp = StampOf(row, wide);
    SetStamp(row, wide, {now_.wide, with_vector ? now_.vector : stamp.vector});
    const DecayFactors factors(now_ - stamp, wide);
    if (wide) Scale(row.At<float>(layout_.wide), 1, factors.wide);
    if (with_vector) Scale(vectors_[vector_count_ - 1].weights, dim, factors.vector);
  }

  bool full() const { return wide_count_ == kRows || vector_count_ == kRows; }

  __attribute__((noinline)) void Apply() {
    config_.wide_optimizer.Apply(header_.wide_learning_rate, wides_, wide_count_);
    config_.optimizer.Apply(header_.learning_rate, vectors_, vector_count_);
    if (precision_ != Precision::kFloat32) Vectorised(dim_, [&](size_t dim) { Encode(dim); });
    wide_count_ = vector_count_ = 0;
  }

 private:
  static constexpr size_t kRows = 16;

  static uint32_t CountUpdate(Row& row, size_t offset) {
    if (offset == 0) return 0;
    uint32_t& updates = *row.At<uint32_t>(offset);
    return updates += updates != ~0u;
  }

  void AddWide(Row& row, const float* gradient, float show) {
    wides_[wide_count_++] = {row.At<float>(layout_.wide), row.At<float>(layout_.wide_state),
                             gradient, show, CountUpdate(row, layout_.wide_updates)};
  }

  void AddVector(Row& row, const float* gradient, float show) {
    float* weights = row.At<float>(layout_.vector);
    if (precision_ != Precision::kFloat32) {
      weights = &decoded_[vector_count_ * dim_];
      LoadVector(precision_, row.At<char>(layout_.vector), dim_, weights);
      rows_[vector_count_] = &row;
    }
    vectors_[vector_count_++] = {weights, row.At<float>(layout_.vector_state), gradient, show,
                                 CountUpdate(row, layout_.vector_updates)};
  }

  void Encode(size_t dim) {
    for (size_t i = 0; i < vector_count_; ++i) {
      Row& row = *rows_[i];
      const uint64_t draw = Draw(Purpose::kRounding, config_.settings.seed, row.key, header_.step);
      StoreVector(precision_, vectors_[i].weights, dim, row.At<char>(layout_.vector),
                  [&](uint32_t j) { return Expand(draw, j) >> 16; });
    }
  }

  const Config& config_;
  const RowLayout layout_;
  const UpdateHeader header_;
  const Halvings now_;
  const bool decays_;
  const size_t dim_;
  const Precision precision_;
  std::vector<float> decoded_;
  RowUpdate wides_[kRows], vectors_[kRows];
  Row* rows_[kRows];
  size_t wide_count_ = 0, vector_count_ = 0;
};

}  // namespace

void UpdateRun(const Config& config, const Update& update, Halvings now, Run run) {
  const Settings& settings = config.settings;
  const size_t width = settings.width();
  Batch batch(config, update.header, now);
  std::vector<float> initial(settings.dim);

  auto soon = [&](const Probe& probe) {
    PrefetchLine(update.counts + 2 * probe.position);
    if (update.slots) PrefetchLine(update.slots + probe.position);
    if (update.gradients) PrefetchBytes(update.gradients + probe.position * width, 4 * width);
  };
  auto visit = [&](size_t dim, const Probe& probe, uint64_t hash, Row* row) {
    const size_t i = probe.position;
    const uint64_t key = probe.key;
    const float show = update.counts[2 * i], click = update.counts[2 * i + 1];
    Shard& shard = run.ShardOf(probe);
    if (row && shard.copy()) shard.Preserve(key);
    bool trains_vector = true;
    if (!row || row->stage != Stage::kFull) {
      const auto stage = StageAfterPush(settings, key, row, show, click, update.header.step);
      if (!stage) return;
      const Stage earned = *stage;
      if (!row) {
        row = shard.Add(hash, key, earned == Stage::kFull);
      } else if (earned == Stage::kFull) {
        batch.Apply();  // it may point into the row that is about to move
        row = shard.Resize(hash, key, true);
      }
      if (settings.wide && row->stage == Stage::kCounted && earned != Stage::kCounted) {
        config.StartWide(*row, config.InitialWide(key));
      }
      if (earned == Stage::kFull) {
        config.InitialVector(key, dim, initial.data());
        config.StartVector(*row, dim, initial.data());
      }
      row->stage = earned;
      // Paddle's rule: the push that earns the vector only initialises it.
      trains_vector = earned == Stage::kFull && settings.admission.kind != Admission::Kind::kScore;
    }
    if (settings.counts) {
      Counts& counts = CountsIn(*row);
      counts.show += show;
      counts.click += click;
      counts.delta_score += settings.score.Of(show, click);
    }
    row->unseen_days = 0;
    row->marks = (row->marks | kChanged) & ~kUntouched;
    if (update.slots && update.slots[i] != -1) row->slot = update.slots[i];

    if (!update.gradients || row->stage == Stage::kCounted) return;
    batch.Add(*row, dim, update.gradients + i * width, show, trains_vector);
    if (batch.full()) batch.Apply();
  };
  Vectorised(settings.dim, [&](size_t dim) {
    Walk(run, config.layout.full_bytes, soon, [&](auto&&... found) { visit(dim, found...); });
  });
}

}  // namespace tf_ps
