// The pulls of one lookup share a tensor of keys and one of rows, and so do their counts and
// gradients. With a tensor for each, TensorFlow's handling of them shows in a step's time.
#ifndef CC_OPS_PACK_H_
#define CC_OPS_PACK_H_

#include "cc/ops/kernel.h"

namespace tf_ps::ops {

// Where one pull lies in a pack. A tensor of `places` has a line of these for each.
struct Place {
  uint64_t first_key, keys, first_value, width;

  uint64_t values() const { return keys * width; }
  // The next rows begin on a cache line of their own, as another thread may write them.
  uint64_t end_value() const { return (first_value + values() + 15) / 16 * 16; }
};
constexpr int64_t kPlaceColumns = sizeof(Place) / sizeof(uint64_t);

class Pack {
 public:
  // Without `places`, all the `keys` are one pull's.
  Pack(const Tensor<const Place>& places, size_t keys)
      : places_(places.size ? places.data : nullptr),
        size_(places.size ? places.size / kPlaceColumns : 1),
        keys_(keys) {}

  size_t size() const { return size_; }
  bool is_plain() const { return !places_; }

  Place operator[](size_t pull) const {
    Require(pull < size_, "a pack has no pull ", pull);
    const Place place = places_ ? places_[pull] : Place{0, keys_, 0, 0};
    Require(place.first_key <= keys_ && place.keys <= keys_ - place.first_key,
            "a pull's keys lie outside its pack");
    return place;
  }

 private:
  const Place* places_;
  size_t size_, keys_;
};

template <class T>
Tensor<T> RowsAt(const Place& place, const Tensor<T>& all) {
  Require(place.width > 0 && place.first_value <= all.size &&
              place.keys <= (all.size - place.first_value) / place.width,
          "a pull's rows lie outside its pack");
  return {
      all.data + place.first_value, {int64_t(place.keys), int64_t(place.width)}, place.values()};
}

}  // namespace tf_ps::ops

#endif  // CC_OPS_PACK_H_
