// The ops that reach a table. Each that reads or writes rows takes a resource that it never reads:
// tf.function orders stateful ops by their resource, so the ops of one table keep their order and
// other tables' overlap them.

#include <algorithm>

#include "cc/client/registry.h"
#include "cc/ops/kernel.h"

namespace tf_ps::ops {
namespace {

class TableKernel {
 public:
  explicit TableKernel(const Attributes& attributes)
      : handle_(attributes.Int("handle")), description_(attributes.String("table")) {}

 protected:
  std::shared_ptr<TableClient> client() const { return FindClient(handle_, description_); }

 private:
  uint64_t handle_;
  std::string description_;
};

class PullKernel : protected TableKernel {
 public:
  explicit PullKernel(const Attributes& attributes)
      : TableKernel(attributes),
        options_{attributes.Bool("training"), attributes.Bool("with_counts")} {}

 protected:
  int64_t WidthOf(const TableClient& table) const {
    return table.settings().width() + 2 * options_.with_counts;
  }

  PullOptions options_;
};

class Pull : PullKernel {
 public:
  using PullKernel::PullKernel;

  static void InferShapes(Shapes& shapes) {
    shapes.Set(0, {kUnknown});
    shapes.SetLike(1, 1);
    shapes.Set(2, {kUnknown, kUnknown});
    shapes.Set(3, {});
  }

  void Compute(Call& call) const {
    const auto table = client();
    const auto ids = call.Input<uint64_t>(1);
    auto allocate = [&](size_t distinct) {
      const int64_t count = distinct;
      return TableClient::Outputs{call.Output<uint64_t>(0, {count}).data,
                                  call.Output<float>(2, {count, WidthOf(*table)}).data};
    };
    int32_t* index = call.Output<int32_t>(1, ids.shape).data;
    call.Output<uint64_t>(3, {})[0] = table->Pull(ids.data, ids.size, options_, index, allocate);
  }
};

// Pull in two halves.
class Dedup : TableKernel {
 public:
  using TableKernel::TableKernel;

  static void InferShapes(Shapes& shapes) {
    shapes.Set(0, {kUnknown});
    shapes.SetLike(1, 0);
  }

  void Compute(Call& call) const {
    const auto ids = call.Input<uint64_t>(0);
    const KeySet keys =
        client()->Deduplicate(ids.data, ids.size, call.Output<int32_t>(1, ids.shape).data);
    std::copy_n(keys.keys(), keys.size(), call.Output<uint64_t>(0, {int64_t(keys.size())}).data);
  }
};

class Fetch : PullKernel {
 public:
  using PullKernel::PullKernel;

  static void InferShapes(Shapes& shapes) {
    shapes.Set(0, {kUnknown, kUnknown});
    shapes.Set(1, {});
  }

  void Compute(Call& call) const {
    const auto table = client();
    const auto keys = call.Input<uint64_t>(1);
    float* rows = call.Output<float>(0, {int64_t(keys.size), WidthOf(*table)}).data;
    call.Output<uint64_t>(1, {})[0] = table->Fetch(keys.data, keys.size, options_, rows);
  }
};

class Prefetch : TableKernel {
 public:
  explicit Prefetch(const Attributes& attributes)
      : TableKernel(attributes),
        max_staleness_(attributes.Int("max_staleness")),
        pulls_(attributes.Int("pulls")) {}

  static void InferShapes(Shapes&) {}

  void Compute(Call& call) const {
    const auto ids = call.Input<uint64_t>(0);
    client()->Prefetch(ids.data, ids.size, max_staleness_, pulls_);
  }

 private:
  uint64_t max_staleness_, pulls_;
};

class Steps : TableKernel {
 public:
  using TableKernel::TableKernel;
  static void InferShapes(Shapes& shapes) { shapes.Set(0, {}); }
  void Compute(Call& call) const { call.Output<uint64_t>(0, {})[0] = client()->transport().steps; }
};

class Push : TableKernel {
 public:
  explicit Push(const Attributes& attributes)
      : TableKernel(attributes),
        parts_(attributes.Int("N")),
        slotted_(attributes.Int("M")),
        schedule_(attributes.Int("schedule")),
        wide_schedule_(attributes.Int("wide_schedule")),
        loss_scaled_(attributes.Bool("loss_scaled")),
        waits_(attributes.Bool("wait")) {
    replica_.group = attributes.Int("group");
    replica_.rank = attributes.Int("rank");
    replica_.size = attributes.Int("size");
  }

  static void InferShapes(Shapes& shapes) {
    shapes.RequireRank(kRates, 1);
    shapes.RequireRank(kLossScale, 0);
    shapes.RequireRank(kFinite, 0);
    shapes.Set(0, {});
  }

  void Compute(Call& call) const {
    const auto table = client();
    const int64_t width = table->settings().width();
    const auto rates = call.Input<float>(kRates);
    Require(rates.size == 2, "`rates` must hold the deep and the wide learning rate");
    PushOptions options{~uint64_t{0},
                        {rates[0], schedule_},
                        {rates[1], wide_schedule_},
                        {},
                        call.Input<bool>(kFinite).scalar(),
                        replica_};
    if (loss_scaled_) options.loss_scale = call.Input<float>(kLossScale).scalar();

    std::vector<Contribution> parts;
    for (int part = 0; part < parts_; ++part) {
      auto input = [&](int list) { return kFirstList + list * parts_ + part; };
      const auto keys = call.Input<uint64_t>(input(0));
      const auto gradients = call.Input<float>(input(1));
      const auto counts = call.Input<float>(input(2));
      const int64_t count = keys.size;
      Require(gradients.shape == Shape{count, width} || gradients.shape == Shape{count, width + 2},
              "the gradients for table '", table->name(),
              "' must have the shape of the pulled rows, [", count, ", ", width, "], but have ",
              ToString(gradients.shape));
      Require(counts.shape == Shape{count, 2},
              "`counts` must hold a show and a click for each key");
      const int32_t* slots = nullptr;
      if (part < slotted_) {
        const auto given = call.Input<int32_t>(input(5));
        Require(!given.size || given.size == keys.size, "`slots` must hold one for each key");
        if (given.size) slots = given.data;
      }
      parts.push_back({keys.size, keys.data, gradients.data,
                       static_cast<size_t>(gradients.shape[1]), counts.data, slots, true,
                       call.Input<float>(input(3)).scalar()});
      options.epoch = std::min(*options.epoch, call.Input<uint64_t>(input(4)).scalar());
    }
    table->Push(parts, options);
    if (waits_) table->transport().Drain(), table->transport().RaiseFailedPush();
    call.Output<float>(0, {})[0] = 0;
  }

 private:
  enum { kRates = 1, kLossScale, kFinite, kFirstList };
  int parts_, slotted_;
  uint64_t schedule_, wide_schedule_;
  bool loss_scaled_, waits_;
  ReplicaPart replica_;
};

constexpr const char *kOrder = "order: resource", *kHandle = "handle: int",
                     *kTable = "table: string";

const bool kRegistered =
    Register<Pull>({"TfPsPull",
                    {kOrder, "ids: int64"},
                    {"keys: int64", "index: int32", "rows: float", "epoch: int64"},
                    {kHandle, kTable, "training: bool", "with_counts: bool"},
                    /*stateful=*/true}) &&
    Register<Dedup>(
        {"TfPsDedup", {"ids: int64"}, {"keys: int64", "index: int32"}, {kHandle, kTable}}) &&
    Register<Fetch>({"TfPsFetch",
                     {kOrder, "keys: int64"},
                     {"rows: float", "epoch: int64"},
                     {kHandle, kTable, "training: bool", "with_counts: bool"},
                     /*stateful=*/true}) &&
    Register<Prefetch>({"TfPsPrefetch",
                        {"ids: int64"},
                        {},
                        {kHandle, kTable, "max_staleness: int >= 0", "pulls: int >= 1 = 1"},
                        /*stateful=*/true}) &&
    Register<Steps>(
        {"TfPsSteps", {kOrder}, {"steps: int64"}, {kHandle, kTable}, /*stateful=*/true}) &&
    Register<Push>({"TfPsPush",
                    {kOrder, "rates: float", "loss_scale: float", "step_is_finite: bool",
                     "keys: N * int64", "gradients: N * float", "counts: N * float",
                     "examples: N * float", "epochs: N * int64", "slots: M * int32"},
                    {"zero: float"},
                    {kHandle, kTable, "N: int >= 1", "M: int >= 0 = 0", "schedule: int",
                     "wide_schedule: int", "loss_scaled: bool", "wait: bool = false",
                     "group: int = 0", "rank: int >= 0 = 0", "size: int >= 1 = 1"},
                    /*stateful=*/true});

}  // namespace
}  // namespace tf_ps::ops
