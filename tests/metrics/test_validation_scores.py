import numpy as np
import pytest

from tf_ps.metrics.validation_scores import ValidationScores


def test_batches_add_up_to_the_exact_weighted_metrics():
    random = np.random.default_rng(0)
    p = 10 ** random.uniform(-6, 0, 2000).round(1) * 0.9
    y, w = random.random(2000) < p**0.2, random.uniform(1, 3, 2000)
    metrics = ValidationScores()
    for part in np.split(np.arange(2000), 4):
        metrics.add(y[part], p[part], w[part])
    in_order = (np.sign(p[y][:, None] - p[~y]) + 1) / 2
    assert metrics.result() == pytest.approx(
        {
            "auc": np.average(in_order, weights=np.outer(w[y], w[~y])),
            "log_loss": np.average(-np.log(np.where(y, p, 1 - p)), weights=w),
            "accuracy": np.average((p > 0.5) == y, weights=w),
        }
    )


def test_one_class_has_no_auc():
    metrics = ValidationScores()
    metrics.add([1, 1], [0.0, 1.0])
    assert metrics.result()["auc"] is None
