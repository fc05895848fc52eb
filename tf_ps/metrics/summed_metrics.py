"""Metrics whose state is sums, so that those of replicas and workers add up exactly."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.config.checks import integer
from tf_ps.graph.placement import on_cpu, refuse_xla
from tf_ps.jobs.job import Job, current_job
from tf_ps.ops.library import check_backend, native_ops

_RESULTS = (
    "auc",
    "bucket_error",
    "mae",
    "rmse",
    "actual_ctr",
    "predicted_ctr",
    "copc",
    "log_loss",
    "examples",
)


@keras.saving.register_keras_serializable("tf_ps")
class ClickMetrics(keras.metrics.Metric):
    """The quality and the calibration of click probabilities, from float64 sums.

    The prediction is the last column of `y_pred`, and the label the last of `y_true`: above 0 is a
    click, and an example with a label below 0 is left out.

    Args:
        report: Any of "auc", "bucket_error", "mae", "rmse", "actual_ctr", "predicted_ctr", "copc"
            (the actual rate over the predicted one), "log_loss" and "examples" (the sum of the
            weights). By default, all. XLA cannot compile "bucket_error".
        num_thresholds: Predictions within `1 / num_thresholds` of each other may count as tied.
            Raise it for rates below a percent.
        name: The metric's name in Keras.
        dtype: As for any Keras metric. The sums are float64 whatever it is.

    Returns:
        From `result`, a dict with a scalar for each name in `report`.

    Raises:
        ValueError: `report` has an unknown name.

    Examples:
        >>> metric = tf_ps.metrics.ClickMetrics(["auc", "copc"])
        >>> metric.update_state([0, 0, 1], [0.2, 0.6, 0.4])
        >>> {name: round(float(value), 3) for name, value in metric.result().items()}
        {'auc': 0.5, 'copc': 0.833}
    """

    def __init__(
        self,
        report: Sequence[str] = _RESULTS,
        *,
        num_thresholds: int = 4095,
        name: str = "click_metrics",
        dtype: str | None = None,
    ) -> None:
        check_backend()
        super().__init__(name=name, dtype=dtype)
        self.report = (report,) if isinstance(report, str) else tuple(report)
        if not self.report or not set(self.report) <= set(_RESULTS):
            raise ValueError(f"`report` must list some of {_RESULTS}, but is {report!r}.")
        self.num_thresholds = integer("num_thresholds", num_thresholds, 1, 2**24)
        # The negatives' buckets, and then the positives'.
        self.histograms = self.add_variable(
            (2, num_thresholds + 1), "zeros", "float64", name="histograms"
        )
        self.sums = self.add_variable((4,), "zeros", "float64", name="sums")

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        label, predicted = (_last_column(each) for each in (y_true, y_pred))
        weight = tf.cast(label >= 0, tf.float64)
        if sample_weight is not None:
            weight *= tf.reshape(tf.cast(sample_weight, tf.float64), [-1])
        is_outside = tf.reduce_any((predicted < 0) | (predicted > 1))
        tf.debugging.Assert(~is_outside, ["ClickMetrics needs probabilities, not logits."])
        if private_api.in_xla():  # which drops assertions
            predicted += tf.where(is_outside, float("nan"), 0.0)
        # NaN goes to bucket 0, and shows in the sums.
        known = tf.where(tf.math.is_nan(predicted), 0.0, predicted)
        buckets = tf.cast(known * self.num_thresholds, tf.int32)
        buckets += tf.cast(label > 0, tf.int32) * (self.num_thresholds + 1)
        counts = tf.math.unsorted_segment_sum(weight, buckets, 2 * (self.num_thresholds + 1))
        self.histograms.assign_add(tf.reshape(counts, [2, -1]))

        p, y = tf.cast(predicted, tf.float64), tf.cast(label > 0, tf.float64)
        error = tf.abs(p - y)
        surprise = -tf.math.log(tf.clip_by_value(1 - error, 1e-7, 1 - 1e-7))
        self.sums.assign_add(tf.reduce_sum(tf.stack([p, error, error**2, surprise]) * weight, 1))

    def result(self) -> dict[str, tf.Tensor]:
        negatives, positives = tf.unstack(tf.convert_to_tensor(self.histograms), 2)
        sums = tf.convert_to_tensor(self.sums)
        clicks, others = tf.reduce_sum(positives), tf.reduce_sum(negatives)
        examples = clicks + others
        predicted, mae, mse, log_loss = tf.unstack(tf.math.divide_no_nan(sums, examples), 4)
        actual = tf.math.divide_no_nan(clicks, examples)
        in_order = tf.reduce_sum(positives * (tf.cumsum(negatives) - negatives / 2))
        half, zero = tf.constant(0.5, tf.float64), tf.constant(0, tf.float64)
        nan_if_any = 0 * predicted
        results = {
            "auc": tf.where(clicks * others > 0, in_order / (clicks * others), half) + nan_if_any,
            "mae": mae,
            "rmse": tf.sqrt(mse),
            "actual_ctr": actual,
            "predicted_ctr": predicted,
            "copc": tf.where(predicted <= 1e-6, zero, actual / predicted),
            "log_loss": log_loss,
            "examples": examples,
        }
        if "bucket_error" in self.report:
            refuse_xla("the bucket_error of ClickMetrics, which `report` can leave out")
            with on_cpu():
                error = native_ops.tf_ps_bucket_error(negatives, positives)
            results["bucket_error"] = error + nan_if_any
        return {name: results[name] for name in self.report}

    def get_config(self) -> dict[str, Any]:
        own = {"report": list(self.report), "num_thresholds": self.num_thresholds}
        return {**super().get_config(), **own}


def _last_column(values: Any) -> tf.Tensor:
    tensor = tf.cast(tf.convert_to_tensor(values), tf.float32)
    return tf.reshape(tensor[..., -1] if tensor.shape.rank > 1 else tensor, [-1])


def over_workers(
    metrics: Any, job: Job | None = None, *, name: str = "metrics", survivors: bool = False
) -> dict[str, float]:
    """Computes the results that metrics would have if they had seen every worker's examples.

    All workers call it, as they do `job.barrier`. Their own metrics stay as they are. It is for
    workers without a strategy: under one, results are over all replicas already.

    Args:
        metrics: One or a list whose variables are sums, as those of ClickMetrics, AUC and Keras'
            means are; or a model, after its `fit` or `evaluate`.
        job: By default the job that this process has joined, or else this process alone.
        name: The name of the barrier at which the workers exchange their sums.
        survivors: Goes on without the workers that have died or left.

    Returns:
        Each result under its name, the same on all workers.

    Raises:
        TableError: A worker does not come in time.

    Examples:
        >>> metric = tf_ps.metrics.ClickMetrics(["auc"])
        >>> metric.update_state([0, 0, 1], [0.2, 0.6, 0.4])
        >>> tf_ps.metrics.over_workers(metric)
        {'auc': 0.5}
    """
    if isinstance(metrics, keras.Model) and metrics.distribute_strategy.num_replicas_in_sync > 1:
        return plain_logs(metrics.get_metrics_result())
    listed = metrics.metrics if isinstance(metrics, keras.Model) else keras.tree.flatten(metrics)
    variables = [variable for metric in listed for variable in metric.variables]
    own = [np.asarray(variable.numpy(), np.float64).reshape(-1) for variable in variables]
    total = (job or current_job()).sum(name, np.concatenate([[], *own]), survivors=survivors)
    pieces = np.split(total, np.cumsum([len(values) for values in own], dtype=int))
    summed = [
        (variable, tf.cast(piece.reshape(variable.shape), variable.dtype))
        for variable, piece in zip(variables, pieces, strict=False)
    ]
    with keras.StatelessScope(summed):
        return plain_logs({metric.name: metric.result() for metric in listed})


def plain_logs(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Floats in place of scalars, and a metric's several results each under its own name."""
    plain: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            plain |= plain_logs(value)
        else:
            plain[name] = float(value) if getattr(value, "shape", None) == () else value
    return plain
