// Lookup, which takes any number of features from their ids to their activations, and its gradient.
//
// The `features` attribute has a line for each, with fields between tabs:
//
//   name, output, combiner, weighted, uneven, extra, cvm, wide, dim, slots, sums_wide, training,
//   handle, table
//
// Features with the same `output` are written side by side into that tensor of `deep`, in order.
// A feature's splits, weights and extra columns are read only if its line says that it has them.
// The keys and rows of all features are one pack.

#include <algorithm>
#include <sstream>

#include "cc/base/meters.h"
#include "cc/base/parallel.h"
#include "cc/client/pulling.h"
#include "cc/client/registry.h"
#include "cc/ops/features.h"
#include "cc/ops/pack.h"

namespace tf_ps::ops {
namespace {

constexpr size_t kValuesWorthSharing = 1 << 16;

struct Feature {
  explicit Feature(const std::string& line) {
    std::istringstream fields(line);
    std::string combiner;
    FillLayout& layout = filling.layout;
    std::getline(fields, name, '\t');
    fields >> output >> combiner >> filling.weighted >> is_uneven >> has_extra >> layout.cvm >>
        layout.wide >> layout.dim >> layout.slots >> layout.sums_wide >> options.training >>
        handle >> std::ws;
    Require(bool(std::getline(fields, table)), "this is not a line of `features`: ", line);
    filling.SetCombiner(combiner);
    options.with_counts = layout.has_counts = layout.cvm;
    options.uncommitted = options.training;  // the step's push then waits instead
  }

  std::string name, table;
  size_t output;
  bool is_uneven, has_extra;
  uint64_t handle;
  Filling filling;
  PullOptions options;
};

class FeatureKernel {
 public:
  explicit FeatureKernel(const Attributes& attributes) : outputs_(attributes.Int("D")) {
    for (const std::string& line : attributes.Lines("features")) {
      Require(features_.emplace_back(line).output < outputs_, "a feature has no output");
    }
    Require(int64_t(features_.size()) == attributes.Int("N"), "`features` must have N lines");
    for (const Feature& feature : features_) wides_ += feature.filling.layout.wide;
    Require(int64_t(wides_) == attributes.Int("W"), "W features must have a wide weight");
  }

  static void InferShapes(Shapes& shapes) { shapes.SetAllUnknown(); }

 protected:
  enum { kIds, kIndex = kIds, kSplits, kWeights, kExtra, kLists };

  // A batch of all features, and where each lies in its output.
  struct Batch {
    std::vector<Filling::Inputs> inputs;
    std::vector<size_t> offsets;
    std::vector<Shape> deep;
  };

  // Inputs and outputs begin with lists of one for each feature.
  int At(int list, size_t feature = 0) const { return list * features_.size() + feature; }

  Batch Check(Call& call, const Place* places, const Tensor<const float>& rows,
              const std::vector<Tensor<const int32_t>>& indexes) const {
    const Tensor<const int64_t> no_splits{};
    const Tensor<const float> none{nullptr, {0, 0}, 0};
    Batch batch{{}, {}, std::vector<Shape>(outputs_, Shape{kUnknown, 0})};
    batch.inputs.reserve(features_.size());
    for (size_t i = 0; i < features_.size(); ++i) {
      const Feature& feature = features_[i];
      try {
        const Filling::Inputs& in = batch.inputs.emplace_back(feature.filling.Check(
            RowsAt(places[i], rows), indexes[i],
            feature.is_uneven ? call.Input<int64_t>(At(kSplits, i)) : no_splits,
            feature.filling.weighted ? call.Input<float>(At(kWeights, i)) : none,
            feature.has_extra ? call.Input<float>(At(kExtra, i)) : none));
        Shape& deep = batch.deep[feature.output];
        Require(deep[0] == kUnknown || deep[0] == in.deep[0], "it has ", in.deep[0],
                " examples, and those before it have ", deep[0]);
        batch.offsets.push_back(deep[1]);
        deep = {in.deep[0], deep[1] + in.deep[1]};
      } catch (const Error& error) {
        Fail(error.code(), feature.name, ": ", error.what());
      }
    }
    for (size_t i = 0; i < features_.size(); ++i) {
      batch.inputs[i].layout.stride = batch.deep[features_[i].output][1];
    }
    return batch;
  }

  const size_t outputs_;
  size_t wides_ = 0;
  std::vector<Feature> features_;
};

class Lookup : public FeatureKernel {
 public:
  explicit Lookup(const Attributes& attributes)
      : FeatureKernel(attributes), is_ahead_(attributes.Bool("ahead")) {}

  void Compute(Call& call) const {
    const int64_t count = features_.size();
    std::vector<Tensor<const int32_t>> indexes;
    std::vector<PullTask> tasks;
    indexes.reserve(count), tasks.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      const Feature& feature = features_[i];
      const auto ids = call.Input<uint64_t>(At(kIds, i));
      auto index = call.Output<int32_t>(i, ids.shape);
      tasks.push_back({FindClient(feature.handle, feature.table), ids.data, ids.size,
                       feature.options, index.data});
      indexes.push_back({index.data, std::move(index.shape), index.size});
    }
    auto* const places = reinterpret_cast<Place*>(
        call.Output<uint64_t>(count + kPlaces, {count, kPlaceColumns}).data);
    Tensor<const float> rows{};
    PullAll(tasks, [&] { rows = Allocate(call, tasks, places); });

    const Timed timed(Meter::kFill);
    const Batch batch = Check(call, places, rows, indexes);
    const auto generations = call.Output<uint64_t>(count + kGenerations, {count});
    std::vector<float*> deep;
    for (size_t i = 0; i < outputs_; ++i) {
      deep.push_back(call.Output<float>(count + kWide + wides_ + i, batch.deep[i]).data);
    }
    std::vector<FillTask> fills;
    for (int64_t i = 0, wide = count + kWide; i < count; ++i) {
      const Filling::Inputs& in = batch.inputs[i];
      generations[i] = tasks[i].generation;
      fills.push_back({in.layout, in.bags, in.rows.data, in.extra,
                       deep[features_[i].output] + batch.offsets[i],
                       in.layout.wide ? call.Output<float>(wide++, in.wide).data : nullptr});
      tasks[i].table->prefetch_hits += is_ahead_;
    }
    Fill(fills);
  }

 private:
  enum { kKeys, kRows, kPlaces, kGenerations, kWide };  // after the list of indexes

  Tensor<const float> Allocate(Call& call, std::vector<PullTask>& tasks, Place* places) const {
    const size_t count = tasks.size();
    int64_t keys = 0, values = 0;
    for (size_t i = 0; i < count; ++i) {
      const size_t width = tasks[i].table->settings().width() + 2 * tasks[i].options.with_counts;
      places[i] = {uint64_t(keys), tasks[i].distinct, uint64_t(values), width};
      keys += places[i].keys;
      values = places[i].end_value();
    }
    uint64_t* const all_keys = call.Output<uint64_t>(count + kKeys, {keys}).data;
    const auto rows = call.Output<float>(count + kRows, {values});
    for (size_t i = 0; i < count; ++i) {
      tasks[i].keys = all_keys + places[i].first_key;
      tasks[i].rows = rows.data + places[i].first_value;
      std::fill(tasks[i].rows + places[i].values(), rows.data + places[i].end_value(), 0.0f);
    }
    return {rows.data, rows.shape, rows.size};
  }

  const bool is_ahead_;  // of its step, in a pipeline
};

// The gradient of a pack's rows. `wanted` has a 1 for each feature that is to have more than zeros.
class LookupGrad : public FeatureKernel {
 public:
  explicit LookupGrad(const Attributes& attributes)
      : FeatureKernel(attributes), wanted_(attributes.String("wanted")) {
    Require(wanted_.size() == features_.size(), "`wanted` must have N characters");
  }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFillGradient);
    const size_t count = features_.size();
    std::vector<Tensor<const int32_t>> indexes;
    indexes.reserve(count);
    for (size_t i = 0; i < count; ++i) indexes.push_back(call.Input<int32_t>(At(kIndex, i)));
    const auto rows = call.Input<float>(At(kLists) + kRows);
    const auto places = call.Input<Place>(At(kLists) + kPlaces);
    Require(places.size == count * kPlaceColumns, "`places` must have N lines");
    const Batch batch = Check(call, places.data, rows, indexes);
    std::vector<const float*> d_deep, d_wide;
    std::vector<size_t> values;
    int input = At(kLists) + kWideGradients;
    for (const Filling::Inputs& in : batch.inputs) {
      d_wide.push_back(in.layout.wide ? GradientOf(call, input++, in.wide) : nullptr);
      values.push_back(in.bags.ids * in.layout.dim);
    }
    for (const Shape& shape : batch.deep) d_deep.push_back(GradientOf(call, input++, shape));
    const auto d_rows = call.Output<float>(0, rows.shape);
    ParallelForTasks(values, kValuesWorthSharing, [&](size_t i) {
      const Filling::Inputs& in = batch.inputs[i];
      float* const first = d_rows.data + places[i].first_value;
      float* const end = d_rows.data + std::min<size_t>(places[i].end_value(), d_rows.size);
      if (wanted_[i] == '0') return std::fill(first, end, 0.0f);
      std::fill(first + in.rows.size, end, 0.0f);
      FillGradient(in.layout, in.bags, in.rows.data, d_deep[features_[i].output] + batch.offsets[i],
                   d_wide[i], in.rows.shape[0], first);
    });
  }

 private:
  enum { kRows, kPlaces, kWideGradients };  // after the lists
  const std::string wanted_;
};

const bool kRegistered =
    Register<Lookup>({"TfPsLookup",
                      {"ids: N * int64", "splits: N * int64", "weights: N * float",
                       "extra: N * float", "orders: K * resource"},
                      {"index: N * int32", "keys: int64", "rows: float", "places: int64",
                       "epochs: int64", "wide: W * float", "deep: D * float"},
                      {"features: string", "N: int >= 1", "W: int >= 0", "D: int >= 1",
                       "K: int >= 1", "ahead: bool = false"},
                      /*stateful=*/true}) &&
    Register<LookupGrad>(
        {"TfPsLookupGrad",
         {"index: N * int32", "splits: N * int64", "weights: N * float", "extra: N * float",
          "rows: float", "places: int64", "d_wide: W * float", "d_deep: D * float"},
         {"d_rows: float"},
         {"features: string", "wanted: string", "N: int >= 1", "W: int >= 0", "D: int >= 1"}});

}  // namespace
}  // namespace tf_ps::ops
