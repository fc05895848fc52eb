"""Notices training that diverged. Sigmoids saturate, so it often ends without a NaN."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps.data.batches import to_dataset
from tf_ps.data.examples import Examples
from tf_ps.data.layout import Column
from tf_ps.data.passes import Passes
from tf_ps.metrics.validation_scores import BinaryScores, RegressionScores
from tf_ps.models.runs.click_model import ClickModel

_SAMPLE = 4096
# Wide margins, since a log's first examples may be unlike its last, and positives few.
_TIMES_A_CONSTANT, _LEAST_LOG_LOSS = 1.5, 0.05


def sample_of(examples: Examples, passes: Passes) -> tf.data.Dataset:
    sample = examples[np.random.default_rng(0).permutation(len(examples))[:_SAMPLE]]
    return to_dataset(lambda: [sample], passes.spec(), _SAMPLE)


def warn_if_diverged(trained: ClickModel, seen: Iterable[Any]) -> None:
    """`seen` are batches that it was trained on."""
    for label, scores in trained.evaluate(seen).of_label.items():
        errors = _own_and_a_constants(scores, trained.layout.column(label))
        if errors and errors[0] > _TIMES_A_CONSTANT * errors[1]:
            warnings.warn(
                f"Training seems to have diverged: on its own examples, the model predicts "
                f"'{label}' with an error of {errors[0]:.3g}, where a constant has at most "
                f"{errors[1]:.3g}. Lower --table-learning-rate or --learning-rate, or shuffle a "
                "log that is sorted by its label.",
                stacklevel=1,
            )


def _own_and_a_constants(
    scores: BinaryScores | RegressionScores, label: Column
) -> tuple[float, float] | None:
    found: dict[str, Any] = scores.result()
    if isinstance(scores, RegressionScores):
        # The sample may lack the rare amounts that set the label's unit.
        return (found["rmse"], max(scores.deviation(), label.scale)) if found["rmse"] else None
    if found["auc"] is None:
        return None
    rates = found["actual_ctr"], 1 - found["actual_ctr"]
    return found["log_loss"], max(-sum(p * math.log(p) for p in rates if p > 0), _LEAST_LOG_LOSS)
