// Lookup, which takes any number of features from their ids to their activations, and its gradient.
//
// The `features` attribute has a line for each, with fields between tabs:
//
//   name, output, combiner, weighted, cvm, wide, dim, slots, training, handle, table
//
// Features with the same `output` are written side by side into that tensor of `deep`, in order.

#include <algorithm>
#include <sstream>

#include "cc/base/meters.h"
#include "cc/base/parallel.h"
#include "cc/client/pulling.h"
#include "cc/client/registry.h"
#include "cc/ops/features.h"

namespace tf_ps::ops {
namespace {

constexpr size_t kValuesWorthSharing = 1 << 16;

struct Feature {
  explicit Feature(const std::string& line) {
    std::istringstream fields(line);
    std::string combiner;
    FillLayout& layout = filling.layout;
    std::getline(fields, name, '\t');
    fields >> output >> combiner >> filling.weighted >> layout.cvm >> layout.wide >> layout.dim >>
        layout.slots >> options.training >> handle >> std::ws;
    Require(bool(std::getline(fields, table)), "this is not a line of `features`: ", line);
    filling.SetCombiner(combiner);
    options.with_counts = layout.has_counts = layout.cvm;
  }

  std::string name, table;
  size_t output;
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
  }

  static void InferShapes(Shapes& shapes) { shapes.SetAllUnknown(); }

 protected:
  // A batch of all features, and where each lies in its output.
  struct Batch {
    std::vector<Filling::Inputs> inputs;
    std::vector<size_t> offsets;
    std::vector<Shape> deep;
  };

  // Inputs and outputs come in lists of one for each feature.
  int At(int list, size_t feature) const { return list * features_.size() + feature; }

  // `first` is the list of splits, which those of weights and extra columns follow.
  Batch Check(Call& call, const std::vector<Tensor<const float>>& rows,
              const std::vector<Tensor<const int32_t>>& indexes, int first) const {
    Batch batch{{}, {}, std::vector<Shape>(outputs_, Shape{kUnknown, 0})};
    batch.inputs.reserve(features_.size());
    for (size_t i = 0; i < features_.size(); ++i) {
      const Feature& feature = features_[i];
      try {
        const Filling::Inputs& in = batch.inputs.emplace_back(feature.filling.Check(
            rows[i], indexes[i], call.Input<int64_t>(At(first, i)),
            call.Input<float>(At(first + 1, i)), call.Input<float>(At(first + 2, i))));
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
  std::vector<Feature> features_;
};

class Lookup : public FeatureKernel {
 public:
  explicit Lookup(const Attributes& attributes)
      : FeatureKernel(attributes), is_ahead_(attributes.Bool("ahead")) {}

  void Compute(Call& call) const {
    const size_t count = features_.size();
    std::vector<Tensor<const float>> rows(count);
    std::vector<Tensor<const int32_t>> indexes;
    std::vector<PullTask> tasks;
    tasks.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      const Feature& feature = features_[i];
      const auto ids = call.Input<uint64_t>(At(kIds, i));
      const auto index = call.Output<int32_t>(At(kIndex, i), ids.shape);
      indexes.push_back({index.data, index.shape, index.size});
      const auto table = FindClient(feature.handle, feature.table);
      const int64_t width = table->settings().width() + 2 * feature.options.with_counts;
      auto allocate = [&, i, width](size_t keys) {
        const auto out = call.Output<float>(At(kRows, i), {int64_t(keys), width});
        rows[i] = {out.data, out.shape, out.size};
        return PullTask::Outputs{call.Output<uint64_t>(At(kKeys, i), {int64_t(keys)}).data,
                                 out.data};
      };
      tasks.push_back({table, ids.data, ids.size, feature.options, index.data, allocate});
    }
    PullAll(tasks);

    const Timed timed(Meter::kFill);
    const Batch batch = Check(call, rows, indexes, kSplits);
    std::vector<float*> deep;
    for (size_t i = 0; i < outputs_; ++i) {
      deep.push_back(call.Output<float>(At(kDeep, i), batch.deep[i]).data);
    }
    std::vector<FillTask> fills;
    for (size_t i = 0; i < count; ++i) {
      const Filling::Inputs& in = batch.inputs[i];
      call.Output<uint64_t>(At(kGenerations, i), {})[0] = tasks[i].generation;
      fills.push_back({in.layout, in.bags, in.rows.data, in.extra,
                       deep[features_[i].output] + batch.offsets[i],
                       call.Output<float>(At(kWide, i), in.wide).data});
      tasks[i].table->prefetch_hits += is_ahead_;
    }
    Fill(fills);
  }

 private:
  enum { kIds, kSplits };
  enum { kKeys, kIndex, kRows, kGenerations, kWide, kDeep };
  const bool is_ahead_;  // of its step, in a pipeline
};

class LookupGrad : public FeatureKernel {
 public:
  using FeatureKernel::FeatureKernel;

  void Compute(Call& call) const {
    const Timed timed(Meter::kFillGradient);
    const size_t count = features_.size();
    std::vector<Tensor<const float>> rows;
    std::vector<Tensor<const int32_t>> indexes;
    for (size_t i = 0; i < count; ++i) {
      rows.push_back(call.Input<float>(At(kRows, i)));
      indexes.push_back(call.Input<int32_t>(At(kIndex, i)));
    }
    const Batch batch = Check(call, rows, indexes, kSplits);
    std::vector<const float*> d_deep, d_wide;
    std::vector<float*> d_rows;
    std::vector<size_t> values;
    for (size_t i = 0; i < outputs_; ++i) {
      d_deep.push_back(GradientOf(call, At(kDeepGradients, i), batch.deep[i]));
    }
    for (size_t i = 0; i < count; ++i) {
      const Filling::Inputs& in = batch.inputs[i];
      d_wide.push_back(in.layout.wide ? GradientOf(call, At(kWideGradients, i), in.wide) : nullptr);
      d_rows.push_back(call.Output<float>(i, rows[i].shape).data);
      values.push_back(in.bags.ids * in.layout.dim);
    }
    ParallelForTasks(values, kValuesWorthSharing, [&](size_t i) {
      const Filling::Inputs& in = batch.inputs[i];
      FillGradient(in.layout, in.bags, in.rows.data, d_deep[features_[i].output] + batch.offsets[i],
                   d_wide[i], in.rows.shape[0], d_rows[i]);
    });
  }

 private:
  enum { kRows, kIndex, kSplits, kWideGradients = 5, kDeepGradients };
};

const bool kRegistered =
    Register<Lookup>(
        {"TfPsLookup",
         {"ids: N * int64", "splits: N * int64", "weights: N * float", "extra: N * float",
          "orders: K * resource"},
         {"keys: N * int64", "index: N * int32", "rows: N * float", "epochs: N * int64",
          "wide: N * float", "deep: D * float"},
         {"features: string", "N: int >= 1", "D: int >= 1", "K: int >= 1", "ahead: bool = false"},
         /*stateful=*/true}) &&
    Register<LookupGrad>(
        {"TfPsLookupGrad",
         {"rows: N * float", "index: N * int32", "splits: N * int64", "weights: N * float",
          "extra: N * float", "d_wide: N * float", "d_deep: D * float"},
         {"d_rows: N * float"},
         {"features: string", "N: int >= 1", "D: int >= 1"}});

}  // namespace
}  // namespace tf_ps::ops
