// The ops that reach a table. Each that reads or writes rows takes a resource that it never reads:
// tf.function orders stateful ops by their resource, so the ops of one table keep their order and
// other tables' overlap them.

#include <algorithm>
#include <sstream>

#include "cc/client/pulling.h"
#include "cc/client/registry.h"
#include "cc/ops/pack.h"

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

// The `tables` attribute has a line for each: any numbers of the op's own, the handle, the table.
struct ListedTable {
  ListedTable(const std::string& line, size_t own) : numbers(own) {
    std::istringstream fields(line);
    for (uint64_t& number : numbers) fields >> number;
    fields >> handle >> std::ws;
    Require(bool(std::getline(fields, description)), "this is not a line of `tables`: ", line);
  }

  std::shared_ptr<TableClient> client() const { return FindClient(handle, description); }

  std::vector<uint64_t> numbers;
  uint64_t handle;
  std::string description;
};

std::vector<ListedTable> ListedTables(const Attributes& attributes, const char* count, size_t own) {
  std::vector<ListedTable> tables;
  for (const std::string& line : attributes.Lines("tables")) tables.emplace_back(line, own);
  Require(int64_t(tables.size()) == attributes.Int(count), "`tables` must have ", count, " lines");
  return tables;
}

class Pull : TableKernel {
 public:
  explicit Pull(const Attributes& attributes)
      : TableKernel(attributes),
        options_{attributes.Bool("training"), attributes.Bool("with_counts")} {}

  static void InferShapes(Shapes& shapes) {
    shapes.Set(0, {kUnknown});
    shapes.SetLike(1, 1);
    shapes.Set(2, {kUnknown, kUnknown});
    shapes.Set(3, {});
  }

  void Compute(Call& call) const {
    const auto table = client();
    const auto ids = call.Input<uint64_t>(1);
    const int64_t width = table->settings().width() + 2 * options_.with_counts;
    int32_t* index = call.Output<int32_t>(1, ids.shape).data;
    std::vector<PullTask> tasks{{table, ids.data, ids.size, options_, index}};
    PullAll(tasks, [&, &task = tasks[0]] {
      task.keys = call.Output<uint64_t>(0, {int64_t(task.distinct)}).data;
      task.rows = call.Output<float>(2, {int64_t(task.distinct), width}).data;
    });
    call.Output<uint64_t>(3, {})[0] = tasks[0].generation;
  }

 private:
  PullOptions options_;
};

class Prefetch {
 public:
  explicit Prefetch(const Attributes& attributes)
      : tables_(ListedTables(attributes, "N", 0)),
        max_staleness_(attributes.Int("max_staleness")) {}

  static void InferShapes(Shapes&) {}

  void Compute(Call& call) const {
    std::vector<PrefetchTask> tasks;
    for (const ListedTable& table : tables_) {
      const auto ids = call.Input<uint64_t>(tasks.size());
      tasks.push_back({table.client(), ids.data, ids.size});
    }
    PrefetchAll(tasks, max_staleness_);
  }

 private:
  std::vector<ListedTable> tables_;
  uint64_t max_staleness_;
};

class Steps : TableKernel {
 public:
  using TableKernel::TableKernel;
  static void InferShapes(Shapes& shapes) { shapes.Set(0, {}); }
  void Compute(Call& call) const { call.Output<uint64_t>(0, {})[0] = client()->transport().steps; }
};

// One update of each table. A table's line starts with the number of its parts, and with the ids
// of its two learning-rate schedules. `parts` has a line for each part, table by table, with the
// number of a pack among the inputs and that of a pull in it.
class Push {
 public:
  explicit Push(const Attributes& attributes)
      : tables_(ListedTables(attributes, "K", 3)),
        packs_(attributes.Int("N")),
        loss_scaled_(attributes.Bool("loss_scaled")),
        waits_(attributes.Bool("wait")) {
    replica_.group = attributes.Int("group");
    replica_.rank = attributes.Int("rank");
    replica_.size = attributes.Int("size");
    std::istringstream parts(attributes.String("parts"));
    for (Part part; parts >> part.pack >> part.pull;) {
      Require(parts_.emplace_back(part).pack < packs_, "a part is of no pack");
    }
    uint64_t listed = 0;
    for (const ListedTable& table : tables_) listed += table.numbers[0];
    Require(listed == parts_.size(), "`parts` must have a line for each part of each table");
  }

  static void InferShapes(Shapes& shapes) {
    shapes.RequireRank(kRates, 1);
    shapes.RequireRank(kLossScale, 0);
    shapes.RequireRank(kFinite, 0);
    shapes.Set(0, {});
  }

  void Compute(Call& call) const {
    const auto rates = call.Input<float>(kRates);
    Require(rates.size == 2 * tables_.size(), "`rates` must hold each table's deep and wide rate");
    PushOptions options{~uint64_t{0}, {}, {}, {}, call.Input<bool>(kFinite).scalar(), replica_};
    if (loss_scaled_) options.loss_scale = call.Input<float>(kLossScale).scalar();

    std::vector<std::shared_ptr<TableClient>> clients;
    std::vector<TableClient::PushTask> tasks;
    std::vector<Inputs> packs;
    for (size_t i = 0; i < packs_; ++i) packs.push_back(Read(call, i));
    const Part* part = parts_.data();
    for (const ListedTable& table : tables_) {
      options.scheduled = {rates[2 * tasks.size()], table.numbers[1]};
      options.wide_scheduled = {rates[2 * tasks.size() + 1], table.numbers[2]};
      tasks.push_back({clients.emplace_back(table.client()).get(), {}, options});
      for (uint64_t i = 0; i < table.numbers[0]; ++i, ++part) {
        AddPart(packs[part->pack], part->pull, tasks.back());
      }
    }
    TableClient::PushAll(tasks);
    for (size_t i = 0; waits_ && i < clients.size(); ++i) {
      clients[i]->transport().Drain();
      clients[i]->transport().RaiseFailedPush();
    }
    call.Output<float>(0, {})[0] = 0;
  }

 private:
  enum { kRates, kLossScale, kFinite, kFirstList };

  struct Part {
    size_t pack, pull;
  };
  struct Inputs {
    Tensor<const uint64_t> keys;
    Tensor<const float> gradients, counts, examples;
    Tensor<const uint64_t> generations;
    Pack pack;
    Tensor<const int32_t> slots;
  };

  Inputs Read(Call& call, size_t pack) const {
    auto input = [&](int list) { return kFirstList + list * packs_ + pack; };
    const auto keys = call.Input<uint64_t>(input(0));
    const Inputs in{keys,
                    call.Input<float>(input(1)),
                    call.Input<float>(input(2)),
                    call.Input<float>(input(3)),
                    call.Input<uint64_t>(input(4)),
                    {call.Input<Place>(input(5)), keys.size},
                    call.Input<int32_t>(input(6))};
    Require(in.counts.shape == Shape{int64_t(keys.size), 2},
            "`counts` must hold a show and a click for each key");
    Require(!in.slots.size || in.slots.size == keys.size, "`slots` must hold one for each key");
    Require(in.examples.size == in.pack.size() && in.generations.size == in.pack.size(),
            "`examples` and `epochs` must be a scalar for each pull");
    return in;
  }

  static void AddPart(const Inputs& in, size_t pull, TableClient::PushTask& task) {
    const Place place = in.pack[pull];
    const auto gradients = in.pack.is_plain() ? in.gradients : RowsAt(place, in.gradients);
    const int64_t count = place.keys, width = task.table->settings().width();
    Require(gradients.shape == Shape{count, width} || gradients.shape == Shape{count, width + 2},
            "the gradients for table '", task.table->name(),
            "' must have the shape of the pulled rows, [", count, ", ", width, "], but have ",
            Printed{gradients.shape});
    const int32_t* slots = in.slots.size ? in.slots.data + place.first_key : nullptr;
    task.parts.push_back({place.keys, in.keys.data + place.first_key, gradients.data,
                          size_t(gradients.shape[1]), in.counts.data + 2 * place.first_key, slots,
                          true, in.examples[pull]});
    task.options.generation = std::min(*task.options.generation, in.generations[pull]);
  }

  std::vector<ListedTable> tables_;
  std::vector<Part> parts_;
  size_t packs_;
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
    Register<Prefetch>({"TfPsPrefetch",
                        {"ids: N * int64"},
                        {},
                        {"tables: string", "N: int >= 1", "max_staleness: int >= 0"},
                        /*stateful=*/true}) &&
    Register<Steps>(
        {"TfPsSteps", {kOrder}, {"steps: int64"}, {kHandle, kTable}, /*stateful=*/true}) &&
    Register<Push>(
        {"TfPsPush",
         {"rates: float", "loss_scale: float", "step_is_finite: bool", "keys: N * int64",
          "gradients: N * float", "counts: N * float", "examples: N * float", "epochs: N * int64",
          "places: N * int64", "slots: N * int32", "orders: K * resource"},
         {"zero: float"},
         {"tables: string", "parts: string", "N: int >= 1", "K: int >= 1", "loss_scaled: bool",
          "wait: bool = false", "group: int = 0", "rank: int >= 0 = 0", "size: int >= 1 = 1"},
         /*stateful=*/true});

}  // namespace
}  // namespace tf_ps::ops
