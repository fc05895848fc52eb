#include "cc/table/update/optimizer.h"

#include <algorithm>
#include <cmath>

#include "cc/base/simd.h"

namespace tf_ps {
namespace {

using Kind = OptimizerSettings::Kind;

float AdamBiasCorrection(const OptimizerSettings& s, uint32_t updates) {
  return std::sqrt(1 - std::pow(s.beta_2, updates)) / (1 - std::pow(s.beta_1, updates));
}

float Clamp(float value, float low, float high) {
  value = value > low ? value : low;
  return value < high ? value : high;
}

// What all optimisers share. A copy on the stack, so that the compiler knows no row aliases it.
struct Step {
  OptimizerSettings s;
  float rate;

  float Gradient(const RowUpdate& row, size_t i) const {
    return Clamp(row.gradient[i], -s.clipvalue, s.clipvalue);
  }

  // weight = formula(i, weight, gradient), after clipping and decay and within the bounds.
  template <class Formula>
  void ForEachWeight(const RowUpdate& row, size_t width, Formula formula) const {
    float* const weights = row.weights;
    TF_PS_INDEPENDENT
    for (size_t i = 0; i < width; ++i) {
      const float decayed = weights[i] - weights[i] * s.weight_decay * rate;
      weights[i] = Clamp(formula(i, decayed, Gradient(row, i)), s.lower_bound, s.upper_bound);
    }
  }

  void Sgd(const RowUpdate& row, size_t width) const {
    if (s.momentum == 0) {
      return ForEachWeight(row, width, [&](size_t, float w, float g) { return w - g * rate; });
    }
    ForEachWeight(row, width, [&](size_t i, float w, float g) {
      const float velocity = row.state[i] = row.state[i] * s.momentum - g * rate;
      return w + (s.nesterov ? velocity * s.momentum - g * rate : velocity);
    });
  }

  void Adagrad(const RowUpdate& row, size_t width) const {
    ForEachWeight(row, width, [&](size_t i, float w, float g) {
      const float sum = row.state[i] += g * g;
      return w - rate * g / std::sqrt(sum + s.epsilon);
    });
  }

  template <bool kAmsgrad>
  void Adam(const RowUpdate& row, size_t width, float bias_correction) const {
    float *const m = row.state, *const v = m + width, *const largest_v = v + width;
    const float alpha = rate * bias_correction, keep_1 = 1 - s.beta_1, keep_2 = 1 - s.beta_2;
    ForEachWeight(row, width, [&](size_t i, float w, float g) {
      m[i] += (g - m[i]) * keep_1;
      float variance = v[i] += (g * g - v[i]) * keep_2;
      if (kAmsgrad) variance = largest_v[i] = Clamp(variance, largest_v[i], kInfinity);
      return w - m[i] * alpha / (std::sqrt(variance) + s.epsilon);
    });
  }

  template <class Power>
  void Ftrl(const RowUpdate& row, size_t width, Power power) const {
    float *const sum = row.state, *const linear = sum + width;
    const float l2 = s.l2 + s.beta / (2 * rate);
    ForEachWeight(row, width, [&](size_t i, float w, float g) {
      const float before = power(sum[i]), after = power(sum[i] += g * g);
      linear[i] += g + 2 * s.l2_shrinkage * w - (after - before) / rate * w;
      const float quadratic = after / rate + 2 * l2;
      return quadratic > 0 ? (Clamp(linear[i], -s.l1, s.l1) - linear[i]) / quadratic : w;
    });
  }

  // Steps first and accumulates afterwards, so a row's first step is exactly rate * gradient.
  void ShowAdagrad(const RowUpdate& row, size_t width) const {
    const float scale = s.per_show && row.show > 0 ? 1 / row.show : 1;
    auto damping = [&](float sum) { return std::sqrt(s.initial_g2sum / (s.initial_g2sum + sum)); };
    if (s.per_weight) {
      return ForEachWeight(row, width, [&](size_t i, float w, float g) {
        const float h = g * scale, sum = row.state[i];
        row.state[i] = sum + h * h;
        return w - rate * h * damping(sum);
      });
    }
    const float step = rate * scale * damping(row.state[0]);
    ForEachWeight(row, width, [&](size_t, float w, float g) { return w - step * g; });
    row.state[0] += SumOfSquares(row, width, scale) / width;
  }

  void AdamD2Sum(const RowUpdate& row, size_t width) const {
    float *const steps = row.state, *const squares = steps + width, *const m = squares + width;
    const float keep_1 = s.beta_1, keep_2 = s.beta_2, take_1 = 1 - s.beta_1;
    ForEachWeight(row, width, [&](size_t i, float w, float g) {
      const float d = steps[i] = steps[i] * keep_2 + 1;
      const float sum = squares[i] = squares[i] * keep_2 + g * g;
      m[i] = m[i] * keep_1 + g * take_1;
      return w - rate * m[i] * std::sqrt(d * (1 + s.epsilon) / (sum + d * s.epsilon));
    });
  }

  // The state holds what the float32 weight rounds off, so that a sum keeps about 48 bits.
  void DecayedSum(const RowUpdate& row, size_t width) const {
    float* const rest = row.state;
    const double decay = row.show > 0 ? s.decay : 1;
    ForEachWeight(row, width, [&](size_t i, float w, float g) {
      const double sum = (double{w} + rest[i]) * decay + double{g} * rate;
      const float rounded = sum;
      rest[i] = sum - rounded;
      return rounded;
    });
  }

  float SumOfSquares(const RowUpdate& row, size_t width, float scale) const {
    auto square = [&](size_t i) { return (Gradient(row, i) * scale) * (Gradient(row, i) * scale); };
    float lanes[8] = {}, rest = 0;
    size_t i = 0;
    for (; i + 8 <= width; i += 8) {
      TF_PS_INDEPENDENT
      for (size_t lane = 0; lane < 8; ++lane) lanes[lane] += square(i + lane);
    }
    for (; i < width; ++i) rest += square(i);
    if (width < 8) return rest;
    return rest + (((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
                   ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7])));
  }
};

}  // namespace

Optimizer::Optimizer(const OptimizerSettings& settings, size_t width)
    : settings_(settings), width_(width) {
  if (settings.kind != Kind::kAdam || width == 0) return;
  constexpr size_t kCached = 1 << 15;
  bias_corrections_.resize(kCached);
  for (size_t updates = 1; updates < kCached; ++updates) {
    bias_corrections_[updates] = AdamBiasCorrection(settings, updates);
  }
}

float Optimizer::BiasCorrection(uint32_t updates) const {
  if (updates < bias_corrections_.size()) return bias_corrections_[updates];
  return bias_corrections_.back() == 1 ? 1 : AdamBiasCorrection(settings_, updates);
}

void Optimizer::InitializeState(float* state) const {
  const bool accumulates = settings_.kind == Kind::kAdagrad || settings_.kind == Kind::kFtrl;
  const size_t filled = accumulates ? width_ : 0;
  std::fill_n(state, filled, settings_.initial_accumulator_value);
  std::fill(state + filled, state + settings_.StateWidth(width_), 0.0f);
}

void Optimizer::Apply(float learning_rate, const RowUpdate* rows, size_t count) const {
  // Ftrl divides by the rate; at zero the weights stand still, as under the other optimisers.
  if (count == 0 || (settings_.kind == Kind::kFtrl && learning_rate == 0)) return;
  Vectorised(width_, [&](size_t width) {
    const Step step{settings_, learning_rate};
    auto for_each_row = [&](auto update) {
      for (size_t i = 0; i < count; ++i) update(RowUpdate(rows[i]));
    };
    switch (step.s.kind) {
      case Kind::kSgd:
        return for_each_row([&](const RowUpdate& row) { step.Sgd(row, width); });
      case Kind::kAdagrad:
        return for_each_row([&](const RowUpdate& row) { step.Adagrad(row, width); });
      case Kind::kShowAdagrad:
        return for_each_row([&](const RowUpdate& row) { step.ShowAdagrad(row, width); });
      case Kind::kAdamD2Sum:
        return for_each_row([&](const RowUpdate& row) { step.AdamD2Sum(row, width); });
      case Kind::kDecayedSum:
        return for_each_row([&](const RowUpdate& row) { step.DecayedSum(row, width); });
      case Kind::kAdam:
        return for_each_row([&](const RowUpdate& row) {
          const float correction = BiasCorrection(row.updates);
          step.s.amsgrad ? step.Adam<true>(row, width, correction)
                         : step.Adam<false>(row, width, correction);
        });
      case Kind::kFtrl:
        return for_each_row([&](const RowUpdate& row) {
          const float exponent = -step.s.learning_rate_power;
          if (exponent == 0.5f) return step.Ftrl(row, width, [](float x) { return std::sqrt(x); });
          step.Ftrl(row, width, [&](float x) { return std::pow(x, exponent); });
        });
    }
  });
}

}  // namespace tf_ps
