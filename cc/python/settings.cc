#include "cc/python/bindings.h"

namespace tf_ps::python {
namespace {

// What is absent keeps its default.
template <class T>
void Read(nb::handle fields, const char* name, T& value) {
  const nb::object field = fields.attr("get")(name);
  if (field.is_none()) return;
  if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(nb::cast<int>(field));
  } else if constexpr (std::is_same_v<T, float>) {
    value = static_cast<float>(nb::cast<double>(field));
  } else {
    value = nb::cast<T>(field);
  }
}

Initializer ToInitializer(nb::handle fields) {
  Initializer s;
  Read(fields, "kind", s.kind);
  Read(fields, "offset", s.offset);
  Read(fields, "scale", s.scale);
  Read(fields, "seed", s.seed);
  return s;
}

OptimizerSettings ToOptimizer(nb::handle fields) {
  using S = OptimizerSettings;
  S s;
  Read(fields, "kind", s.kind);
  Read(fields, "beta_1", s.beta_1);
  Read(fields, "beta_2", s.beta_2);
  Read(fields, "decay", s.decay);
  Read(fields, "dense_decay", s.dense_decay);
  for (const auto& [name, member] : {
           std::pair{"weight_decay", &S::weight_decay},
           {"clipvalue", &S::clipvalue},
           {"clipnorm", &S::clipnorm},
           {"lower_bound", &S::lower_bound},
           {"upper_bound", &S::upper_bound},
           {"momentum", &S::momentum},
           {"initial_accumulator_value", &S::initial_accumulator_value},
           {"epsilon", &S::epsilon},
           {"learning_rate_power", &S::learning_rate_power},
           {"l1_regularization_strength", &S::l1},
           {"l2_regularization_strength", &S::l2},
           {"l2_shrinkage_regularization_strength", &S::l2_shrinkage},
           {"beta", &S::beta},
           {"initial_g2sum", &S::initial_g2sum},
       }) {
    Read(fields, name, s.*member);
  }
  Read(fields, "nesterov", s.nesterov);
  Read(fields, "amsgrad", s.amsgrad);
  Read(fields, "per_weight", s.per_weight);
  Read(fields, "per_show", s.per_show);
  return s;
}

}  // namespace

Settings ToSettings(const nb::dict& fields) {
  Settings s;
  Read(fields, "dim", s.dim);
  Read(fields, "wide", s.wide);
  Read(fields, "counts", s.counts);
  Read(fields, "precision", s.precision);
  Read(fields, "seed", s.seed);
  s.has_padding = !fields["padding_id"].is_none();
  Read(fields, "padding_id", s.padding_id);
  s.initializer = ToInitializer(fields["initializer"]);
  s.wide_initializer = ToInitializer(fields["wide_initializer"]);
  s.optimizer = ToOptimizer(fields["optimizer"]);
  s.wide_optimizer = ToOptimizer(fields["wide_optimizer"]);
  Read(fields["admission"], "kind", s.admission.kind);
  Read(fields["admission"], "threshold", s.admission.threshold);
  Read(fields["retention"], "decay", s.retention.decay);
  Read(fields["retention"], "min_score", s.retention.min_score);
  Read(fields["retention"], "max_unseen_days", s.retention.max_unseen_days);
  Read(fields["retention"], "max_bytes", s.retention.max_bytes);
  Read(fields["score"], "nonclick", s.score.nonclick);
  Read(fields["score"], "click", s.score.click);
  return s;
}

}  // namespace tf_ps::python
