"""How well a phase's model predicts a pass that it has not yet trained on."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_ps.jobs.job import Job
from tf_ps.metrics.summed_metrics import ClickMetrics, over_workers
from tf_ps.metrics.validation_scores import by_label
from tf_ps.serving.network import label_columns

_THRESHOLDS = 2**16 - 1  # fine enough for rates of a tenth of a percent


class PassScores:
    def __init__(self, model: keras.Model, tasks: Mapping[str, str], batch_spec: Any) -> None:
        self._metrics = {name: _metrics_for(kind) for name, kind in tasks.items()}

        def add(x: Any, label: tf.Tensor, weight: tf.Tensor | None = None) -> None:
            output = label_columns(model(x, training=False), len(tasks))
            for i, metrics in enumerate(self._metrics.values()):
                for metric in metrics:
                    metric.update_state(label[:, i, None], output[:, i, None], weight)

        self._add = tf.function(add, input_signature=batch_spec, autograph=False)

    def gather(self, batches: tf.data.Dataset) -> None:
        for metric in keras.tree.flatten(self._metrics):
            metric.reset_state()
        for batch in batches:
            self._add(*batch)

    def over_workers(self, job: Job, phase: str) -> dict[str, Any]:
        results = {}
        for label, metrics in self._metrics.items():
            scores: dict[str, Any] = over_workers(metrics, job, name="online scores")
            if math.isnan(scores["mae"]):
                raise FloatingPointError(
                    f"The model of '{phase}' predicts NaN. Look for extreme inputs."
                )
            results[label] = _tidied(scores) if "auc" in scores else scores
        return by_label(results)


def _metrics_for(kind: str) -> list[keras.Metric]:
    if kind == "binary":
        return [ClickMetrics(num_thresholds=_THRESHOLDS)]
    return [keras.metrics.RootMeanSquaredError("rmse"), keras.metrics.MeanAbsoluteError("mae")]


def _tidied(scores: dict[str, Any]) -> dict[str, Any]:
    del scores["examples"]  # the sum of their weights, and not their number
    # It is 0 when no range of predictions had enough clicks to be judged.
    scores["bucket_error"] = scores["bucket_error"] or None
    return scores | ({} if 0 < scores["actual_ctr"] < 1 else {"auc": None})
