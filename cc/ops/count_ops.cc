// What a push tells of each key besides its gradient: its shows and clicks, and its slot.
//
// Both ops take a pack. Their `pulls` attribute has a line of numbers for each pull that they are
// given the ids of, which begins with its number in the pack.

#include <algorithm>
#include <iterator>
#include <sstream>

#include "cc/base/meters.h"
#include "cc/ops/features.h"
#include "cc/ops/pack.h"

namespace tf_ps::ops {
namespace {

class PullsKernel {
 public:
  PullsKernel(const Attributes& attributes, size_t least_numbers) {
    for (const std::string& line : attributes.Lines("pulls")) {
      std::istringstream fields(line);
      pulls_.emplace_back(std::istream_iterator<int32_t>(fields), std::istream_iterator<int32_t>());
      Require(pulls_.back().size() >= least_numbers, "this is not a line of `pulls`: ", line);
    }
    Require(int64_t(pulls_.size()) == attributes.Int("N"), "`pulls` must have N lines");
  }

 protected:
  enum { kKeys, kPlaces, kFirstList };

  Tensor<const int32_t> Index(Call& call, size_t i) const {
    return call.Input<int32_t>(kFirstList + i);
  }
  Tensor<const int64_t> Splits(Call& call, size_t i) const {
    return call.Input<int64_t>(kFirstList + pulls_.size() + i);
  }

  std::vector<std::vector<int32_t>> pulls_;
};

// Each id adds its example's show and click to its key. A line goes on with whether the pull has
// splits, and whether it is strict. If not, clicks that do not fit its ids are left out.
struct CountKeys : PullsKernel {
  explicit CountKeys(const Attributes& attributes) : PullsKernel(attributes, 3) {}
  static void InferShapes(Shapes& shapes) { shapes.Set(0, {kUnknown, 2}); }

  void Compute(Call& call) const {
    const Timed timed(Meter::kFill);
    const int64_t keys = call.Input<int64_t>(kKeys).size;
    const Pack pack(call.Input<Place>(kPlaces), keys);
    const int after_lists = kFirstList + 2 * pulls_.size();
    const Column shows(call.Input<float>(after_lists), "shows");
    const Column clicks(call.Input<float>(after_lists + 1), "clicks");
    const auto counts = call.Output<float>(0, {keys, 2});
    std::fill_n(counts.data, counts.size, 0.0f);
    for (size_t i = 0; i < pulls_.size(); ++i) {
      const Place place = pack[pulls_[i][0]];
      const auto index = Index(call, i);
      const auto splits = pulls_[i][1] ? Splits(call, i) : Tensor<const int64_t>{};
      CountPerKey(shows.Of(index, splits, true), clicks.Of(index, splits, pulls_[i][2]), place.keys,
                  counts.data + 2 * place.first_key);
    }
  }

 private:
  class Column {
   public:
    Column(Tensor<const float> given, const char* name)
        : given_(std::move(given)), axes_(given_.shape.size()), name_(name) {
      while (axes_ > 0 && given_.shape[axes_ - 1] == 1) --axes_;
    }

    BagValues Of(const Tensor<const int32_t>& index, const Tensor<const int64_t>& splits,
                 bool is_strict) const {
      const Shape examples = splits.size ? Shape{int64_t(splits.size - 1)} : index.shape;
      const bool fits =
          axes_ <= examples.size() &&
          std::equal(examples.begin(), examples.begin() + axes_, given_.shape.begin());
      if (fits)
        return {MakeBags(index, axes_ ? splits : Tensor<const int64_t>{}, axes_), given_.data};
      Require(!is_strict, name_, " of shape ", Printed{given_.shape},
              " do not match the leading axes of the ids, ", Printed{examples});
      return {};
    }

   private:
    const Tensor<const float> given_;
    size_t axes_;
    const char* const name_;
  };
};

// A line goes on with labels, which the pull's bags take in turn. A key in several gets the last.
struct SlotsOfKeys : PullsKernel {
  explicit SlotsOfKeys(const Attributes& attributes) : PullsKernel(attributes, 2) {}
  static void InferShapes(Shapes& shapes) { shapes.Set(0, {kUnknown}); }

  void Compute(Call& call) const {
    const int64_t keys = call.Input<int64_t>(kKeys).size;
    const Pack pack(call.Input<Place>(kPlaces), keys);
    const auto slots = call.Output<int32_t>(0, {keys});
    std::fill_n(slots.data, slots.size, -1);
    for (size_t i = 0; i < pulls_.size(); ++i) {
      const std::vector<int32_t>& line = pulls_[i];
      const Place place = pack[line[0]];
      if (line.size() == 2) {
        std::fill_n(slots.data + place.first_key, place.keys, line[1]);
        continue;
      }
      const auto index = Index(call, i);
      const auto splits = Splits(call, i);
      Require(splits.size || index.shape.size() >= 2, "slots need ids with an axis of slots");
      const Bags bags = MakeBags(index, splits, 2);
      bags.Check(place.keys);
      Label(bags, &line[1], &line.back(), slots.data + place.first_key);
    }
  }

 private:
  static void Label(const Bags bags, const int32_t* first, const int32_t* last, int32_t* slots) {
    auto label_all = [&](auto end_of_bag) {
      const int32_t* label = first;
      for (size_t bag = 0, i = 0; bag < bags.count; ++bag) {
        for (const size_t end = end_of_bag(i, bag); i < end; ++i) {
          if (bags.index[i] >= 0) slots[bags.index[i]] = *label;
        }
        label = label == last ? first : label + 1;
      }
    };
    if (!bags.splits && bags.length == 1) return label_all([](size_t i, size_t) { return i + 1; });
    label_all([&](size_t, size_t bag) { return bags.Start(bag + 1); });
  }
};

const bool kRegistered = Register<CountKeys>({"TfPsCountKeys",
                                              {"keys: int64", "places: int64", "index: N * int32",
                                               "splits: N * int64", "show: float", "click: float"},
                                              {"counts: float"},
                                              {"N: int >= 1", "pulls: string"}}) &&
                         Register<SlotsOfKeys>({"TfPsSlotsOfKeys",
                                                {"keys: int64", "places: int64", "index: N * int32",
                                                 "splits: N * int64"},
                                                {"slots: int32"},
                                                {"N: int >= 1", "pulls: string"}});

}  // namespace
}  // namespace tf_ps::ops
