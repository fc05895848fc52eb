// A table's settings as plain values. tf_ps/config validates and documents them.
#ifndef CC_TABLE_SETTINGS_H_
#define CC_TABLE_SETTINGS_H_

#include <cstddef>
#include <cstdint>
#include <limits>

namespace tf_ps {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Precision { kFloat32, kFloat16, kBfloat16, kInt8 };

constexpr size_t VectorBytes(Precision precision, size_t dim) {
  if (precision == Precision::kInt8) return sizeof(float) + dim;
  return dim * (precision == Precision::kFloat32 ? 4 : 2);
}

struct Initializer {
  enum class Kind { kUniform, kNormal, kTruncatedNormal };
  Kind kind = Kind::kUniform;
  // offset + scale * (uniform on [0, 1), or standard normal). A constant has scale 0.
  float offset = 0, scale = 0;
  uint64_t seed = 0;
};

struct OptimizerSettings {
  enum class Kind { kSgd, kAdagrad, kAdam, kFtrl, kShowAdagrad, kAdamD2Sum, kDecayedSum };
  Kind kind = Kind::kSgd;
  float weight_decay = 0, clipvalue = kInfinity, clipnorm = kInfinity;
  double dense_decay = 0;  // the client turns it into each push's halvings
  float lower_bound = -kInfinity, upper_bound = kInfinity;
  float momentum = 0;
  bool nesterov = false;
  float initial_accumulator_value = 0, epsilon = 0;
  double beta_1 = 0, beta_2 = 0;
  bool amsgrad = false;
  double decay = 1;
  float learning_rate_power = -0.5, l1 = 0, l2 = 0, l2_shrinkage = 0, beta = 0;
  float initial_g2sum = 3;
  bool per_weight = false, per_show = true;

  // The floats of state that `weights` weights need.
  size_t StateWidth(size_t weights) const {
    switch (kind) {
      case Kind::kSgd:
        return momentum != 0 ? weights : 0;
      case Kind::kAdagrad:
        return weights;
      case Kind::kAdam:
        return (amsgrad ? 3 : 2) * weights;
      case Kind::kFtrl:
        return 2 * weights;
      case Kind::kShowAdagrad:
        return per_weight || weights == 0 ? weights : 1;
      case Kind::kAdamD2Sum:
        return 3 * weights;
      case Kind::kDecayedSum:
        return weights;
    }
    return 0;
  }
};

struct Admission {
  enum class Kind { kAlways, kCount, kProbability, kScore };
  Kind kind = Kind::kAlways;
  double threshold = 0;
};

struct Retention {
  double decay = 1;
  float min_score = -kInfinity;
  uint32_t max_unseen_days = std::numeric_limits<uint32_t>::max();
  uint64_t max_bytes = std::numeric_limits<uint64_t>::max();  // on this server
};

struct Score {
  double nonclick = 0.1, click = 1;

  // Rounded to float, so that ten shows of 0.1 reach a threshold of 1 whatever the last bit says.
  float Of(double shows, double clicks) const {
    return static_cast<float>(nonclick * (shows - clicks) + click * clicks);
  }
};

struct Settings {
  size_t dim = 0;
  bool wide = false, counts = true;
  Precision precision = Precision::kFloat32;
  uint64_t seed = 0;
  bool has_padding = true;
  uint64_t padding_id = 0;
  Initializer initializer, wide_initializer;
  OptimizerSettings optimizer, wide_optimizer;
  Admission admission;
  Retention retention;
  Score score;

  // The weights of a row: the wide one, if any, and then the vector.
  size_t width() const { return wide + dim; }
};

}  // namespace tf_ps

#endif  // CC_TABLE_SETTINGS_H_
