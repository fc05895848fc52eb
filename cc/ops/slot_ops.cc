// The slot that each of a pull's keys came from.

#include "cc/embedding/fill.h"
#include "cc/ops/kernel.h"

namespace tf_ps::ops {
namespace {

// The ids are bags, which take the `labels` in turn. A key in several gets the last.
struct SlotsOfKeys {
  explicit SlotsOfKeys(const Attributes&) {}
  static void InferShapes(Shapes& shapes) { shapes.Set(0, {kUnknown}); }

  void Compute(Call& call) const {
    const int64_t keys = call.Input<int64_t>(0).size;
    const auto index = call.Input<int32_t>(1);
    const auto splits = call.Input<int64_t>(2);
    const auto labels = call.Input<int32_t>(3);
    Require(labels.size > 0 && (splits.size || index.shape.size() >= 2),
            "slots need labels, and ids with an axis of slots");
    Bags bags{index.data, nullptr, index.size, splits.size - 1, splits.data};
    if (!splits.size) {
      bags.splits = nullptr;
      bags.count = index.shape[0] * index.shape[1];
      bags.length = bags.count ? index.size / bags.count : 0;
    }
    bags.Check(keys);
    const auto slots = call.Output<int32_t>(0, {keys});
    std::fill_n(slots.data, slots.size, -1);
    auto label_all = [&](auto end_of_bag) {
      const int32_t *const rows = index.data, *const last = labels.data + labels.size - 1;
      const int32_t* label = labels.data;
      for (size_t bag = 0, i = 0; bag < bags.count; ++bag) {
        for (const size_t end = end_of_bag(i, bag); i < end; ++i) {
          if (rows[i] >= 0) slots[rows[i]] = *label;
        }
        label = label == last ? labels.data : label + 1;
      }
    };
    if (!bags.splits && bags.length == 1) return label_all([](size_t i, size_t) { return i + 1; });
    label_all([&](size_t, size_t bag) { return bags.Start(bag + 1); });
  }
};

const bool kRegistered =
    Register<SlotsOfKeys>({"TfPsSlotsOfKeys",
                           {"keys: int64", "index: int32", "splits: int64", "labels: int32"},
                           {"slots: int32"},
                           {}});

}  // namespace
}  // namespace tf_ps::ops
