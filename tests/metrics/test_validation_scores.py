import numpy as np
import pytest

from tf_ps.metrics.validation_scores import BinaryScores, ValidationScores


def test_batches_add_up_to_the_exact_weighted_metrics():
    random = np.random.default_rng(0)
    p = 10 ** random.uniform(-6, 0, 2000).round(1) * 0.9
    y, w = random.random(2000) < p**0.2, random.uniform(1, 3, 2000)
    metrics = BinaryScores()
    for part in np.split(np.arange(2000), 4):
        metrics.add(y[part], p[part], w[part])
    in_order = (np.sign(p[y][:, None] - p[~y]) + 1) / 2
    found, (false, true) = metrics.result(), metrics.roc_curve()
    assert np.diff(false) @ (true[1:] + true[:-1]) / 2 == pytest.approx(found["auc"])
    assert found.pop("calibration_error") > abs(found["actual_ctr"] - found["predicted_ctr"]) - 1e-9
    assert found == pytest.approx(
        {
            "actual_ctr": np.average(y, weights=w),
            "predicted_ctr": np.average(p, weights=w),
            "copc": (y @ w) / (p @ w),
            "auc": np.average(in_order, weights=np.outer(w[y], w[~y])),
            "log_loss": np.average(-np.log(np.where(y, p, 1 - p)), weights=w),
            "accuracy": np.average((p > 0.5) == y, weights=w),
        }
    )


def test_one_class_has_no_auc():
    metrics = BinaryScores()
    metrics.add([1, 1], [0.0, 1.0])
    assert metrics.result()["auc"] is None


def test_errors_of_calibration_in_different_ranges_do_not_cancel():
    metrics = BinaryScores()
    metrics.add([0, 0, 1, 1], [0.2, 0.2, 0.8, 0.8])
    assert (metrics.result()["copc"], metrics.result()["calibration_error"]) == pytest.approx(
        (1, 0.2)
    )
    np.testing.assert_allclose(metrics.calibration_curve(), [[0.2, 0.8], [0, 1]])


def test_each_label_has_its_own_figures_and_a_binary_one_its_groups():
    scores = ValidationScores({"minutes": "regression", "click": "binary"})
    labels = np.array([[1, 1], [2, 0], [3, 1], [4, 0], [5, 0], [6, 1]])
    predictions = np.array([[4, 0.9], [2, 0.1], [3, 0.3], [4, 0.4], [5, 0.9], [6, 0.1]])
    for part in (slice(3), slice(3, 6)):
        scores.add(labels[part], predictions[part], groups=np.array([7, 7, -8, -8, 0, 0])[part])
    found = scores.result()
    assert (found["rmse"], found["mae"]) == pytest.approx((1.5**0.5, 0.5))
    assert found["labels"]["minutes"]["actual_mean"] == 3.5
    assert (found["labels"]["click"]["group_auc"], found["labels"]["click"]["groups"]) == (0.5, 2)
