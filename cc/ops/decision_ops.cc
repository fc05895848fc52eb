// The ops of the output layers: adapters over word2vec/.

#include "cc/base/hash.h"
#include "cc/ops/kernel.h"
#include "cc/word2vec/class_sampler.h"
#include "cc/word2vec/class_tree.h"
#include "cc/word2vec/logistic_loss.h"

namespace tf_ps::ops {
namespace {

// An op from labels, its first input, to the keys, answers and row splits of their decisions.
struct DecisionKernel {
  static void InferShapes(Shapes& shapes) {
    shapes.RequireRank(0, 2);
    for (const int output : {0, 1, 2}) shapes.Set(output, {kUnknown});
  }

  template <class Source, class... Arguments>
  static void Decide(Call& call, const Source& source, Arguments... arguments) {
    const auto given = call.Input<int64_t>(0);
    Require(given.shape.size() == 2, "the labels must be a matrix");
    const word2vec::Labels labels{given.data, size_t(given.shape[0]), size_t(given.shape[1])};
    const auto splits = call.Output<int64_t>(2, {given.shape[0] + 1});
    source.Split(labels, splits.data);
    const Shape shape{splits[labels.examples]};
    source.Write(labels, splits.data, arguments...,
                 {call.Output<int64_t>(0, shape).data, call.Output<bool>(1, shape).data});
  }
};

class SampleClasses : public DecisionKernel {
 public:
  explicit SampleClasses(const Attributes& attributes)
      : classes_(attributes.Int("classes")), negatives_(attributes.Int("negatives")) {}

  void Compute(Call& call) const {
    const auto aliases = call.Input<int32_t>(1);
    const auto seed = call.Input<uint64_t>(2);
    const auto given = call.Input<int64_t>(3);
    Require(aliases.size == 0 || aliases.shape == Shape{classes_, 2}, "a class has no alias");
    Require(seed.size == 2, "the seed must be two numbers");
    Require(given.size == 0 || given.size == call.Input<int64_t>(0).size * negatives_,
            "each label needs ", negatives_, " negatives");
    const word2vec::ClassSampler sampler{
        aliases.size ? reinterpret_cast<const word2vec::Alias*>(aliases.data) : nullptr, classes_,
        negatives_, given.size ? given.data : nullptr};
    Decide(call, sampler, Mix(Mix(seed[0] + 1) + seed[1]));
  }

 private:
  int64_t classes_, negatives_;
};

struct TreePaths : DecisionKernel {
  explicit TreePaths(const Attributes&) {}

  void Compute(Call& call) const {
    const auto links = call.Input<int32_t>(1), depths = call.Input<int32_t>(2);
    Require(links.size + 1 == 2 * depths.size, "the tree needs a link for each node");
    Decide(call, word2vec::ClassTree{links.data, depths.data, int64_t(depths.size)});
  }
};

// What the loss and its gradient share: their first four inputs.
struct LogisticKernel {
  enum { kInputs, kRows, kIndex, kSplits, kFirstOwn };

  static word2vec::LogisticBatch Read(Call& call) {
    const auto inputs = call.Input<float>(kInputs), rows = call.Input<float>(kRows);
    const auto index = call.Input<int32_t>(kIndex);
    const auto splits = call.Input<int64_t>(kSplits);
    Require(inputs.shape.size() == 2 && rows.shape.size() == 2 &&
                size_t(rows.shape[1] - inputs.shape[1]) <= 1,
            "inputs of shape ", Printed{inputs.shape}, " do not fit rows of shape ",
            Printed{rows.shape});
    Require(int64_t(splits.size) == inputs.shape[0] + 1, "there are ", inputs.shape[0],
            " inputs, but labels for ", int64_t(splits.size) - 1);
    const word2vec::LogisticBatch batch{
        {index.data, nullptr, index.size, splits.size - 1, splits.data},
        inputs.data,
        size_t(inputs.shape[1]),
        size_t(rows.shape[0]),
        rows.shape[1] > inputs.shape[1]};
    batch.Check();
    return batch;
  }
};

struct LogisticLoss : LogisticKernel {
  explicit LogisticLoss(const Attributes&) {}

  static void InferShapes(Shapes& shapes) {
    shapes.Set(0, {kUnknown});
    shapes.Set(1, {kUnknown});
    shapes.SetLike(2, kInputs);
  }

  void Compute(Call& call) const {
    const word2vec::LogisticBatch batch = Read(call);
    const auto answers = call.Input<bool>(kFirstOwn);
    const auto offsets = call.Input<float>(kFirstOwn + 1);
    const int64_t examples = batch.decisions.count, decisions = batch.decisions.ids;
    Require(answers.size == batch.decisions.ids, "each decision needs an answer");
    Require(offsets.size == 0 || offsets.size == batch.row_count, "each row needs an offset");
    const word2vec::LogisticTerms terms{call.Input<float>(kRows).data, answers.data,
                                        offsets.size ? offsets.data : nullptr,
                                        call.Input<float>(kFirstOwn + 2).scalar()};
    word2vec::LogisticLoss(batch, terms, call.Output<float>(0, {examples}).data,
                           call.Output<float>(1, {decisions}).data,
                           call.Output<float>(2, {examples, int64_t(batch.dim)}).data);
  }
};

struct LogisticLossGrad : LogisticKernel {
  explicit LogisticLossGrad(const Attributes&) {}
  static void InferShapes(Shapes& shapes) { shapes.SetLike(0, kRows); }

  void Compute(Call& call) const {
    const word2vec::LogisticBatch batch = Read(call);
    const auto slopes = call.Input<float>(kFirstOwn), d_losses = call.Input<float>(kFirstOwn + 1);
    Require(slopes.size == batch.decisions.ids && d_losses.size == batch.decisions.count,
            "each decision needs a slope, and each example a gradient");
    word2vec::LogisticRowGradient(batch, slopes.data, d_losses.data,
                                  call.Output<float>(0, call.Input<float>(kRows).shape).data);
  }
};

constexpr const char *kLabels = "labels: int64", *kKeys = "keys: int64",
                     *kAnswers = "answers: bool", *kSplits = "splits: int64",
                     *kInputs = "inputs: float", *kRows = "rows: float", *kIndex = "index: int32";

const bool kRegistered =
    Register<SampleClasses>({"TfPsSampleClasses",
                             {kLabels, "aliases: int32", "seed: int64", "given: int64"},
                             {kKeys, kAnswers, kSplits},
                             {"classes: int >= 1", "negatives: int >= 1"}}) &&
    Register<TreePaths>({"TfPsTreePaths",
                         {kLabels, "links: int32", "depths: int32"},
                         {kKeys, kAnswers, kSplits},
                         {}}) &&
    Register<LogisticLoss>(
        {"TfPsLogisticLoss",
         {kInputs, kRows, kIndex, kSplits, kAnswers, "offsets: float", "limit: float"},
         {"losses: float", "slopes: float", "d_inputs: float"},
         {}}) &&
    Register<LogisticLossGrad>(
        {"TfPsLogisticLossGrad",
         {kInputs, kRows, kIndex, kSplits, "slopes: float", "d_losses: float"},
         {"d_rows: float"},
         {}});

}  // namespace
}  // namespace tf_ps::ops
