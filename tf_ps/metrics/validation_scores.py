"""What the commands report: finer than metrics.ClickMetrics, whose buckets are Paddle's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tf_ps.jobs.job import Job
from tf_ps.metrics.per_user import user_auc

# Even in the logit, so that rates near zero, where most of them are, stay apart.
_BUCKETS, _LOGIT_RANGE = 1 << 18, 17.0
_CALIBRATION_BINS = 10

Floats = NDArray[np.float64]


def _checked(labels: ArrayLike, predictions: ArrayLike, weights: ArrayLike | None) -> list[Floats]:
    given = (labels, predictions, np.ones(np.size(labels)) if weights is None else weights)
    arrays = [np.ravel(each).astype(np.float64) for each in given]
    if np.isnan(arrays[1]).any():
        raise ValueError("The model predicts NaN. Look for extreme values among its numbers.")
    return arrays


class BinaryScores:
    def __init__(self) -> None:
        # The weights of the negatives, of the positives, and of the predictions.
        self._histograms = np.zeros((3, _BUCKETS))
        self._log_loss = self._correct = 0.0

    def add(
        self, labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        y, p, w = _checked(labels, probabilities, weights)
        p = p.clip(1e-7, 1 - 1e-7)
        buckets = ((np.log(p / (1 - p)) / _LOGIT_RANGE + 1) * (_BUCKETS / 2)).astype(int)
        for histogram, values in zip(self._histograms, (1 - y, y, p), strict=True):
            np.add.at(histogram, buckets, w * values)
        self._log_loss -= float(w @ (y * np.log(p) + (1 - y) * np.log1p(-p)))
        self._correct += float(w @ np.where(p > 0.5, y, 1 - y))

    def result(self) -> dict[str, float | None]:
        """The AUC is None unless both classes were seen."""
        negatives, positives, predicted = self._histograms
        total, pairs = negatives.sum() + positives.sum(), negatives.sum() * positives.sum()
        in_order = positives @ (negatives.cumsum() - negatives / 2)
        _, clicks, expected = self._bins()
        sums = {
            "log_loss": self._log_loss,
            "accuracy": self._correct,
            "actual_ctr": positives.sum(),
            "predicted_ctr": predicted.sum(),
            "calibration_error": np.abs(clicks - expected).sum(),
        }
        return {
            "auc": float(in_order / pairs) if pairs else None,
            **{name: float(value / total) if total else None for name, value in sums.items()},
            "copc": float(positives.sum() / predicted.sum()) if total else None,
        }

    def _bins(self) -> list[Floats]:
        """Examples, positives and predicted positives in ranges of about as many examples."""
        negatives, positives, predicted = self._histograms
        sizes = negatives + positives
        middles = (sizes.cumsum() - sizes / 2) / (sizes.sum() or 1)
        bins = np.minimum(middles * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
        sums = np.stack([np.bincount(bins, each) for each in (sizes, positives, predicted)])
        return list(sums[:, sums[0] > 0])

    def calibration_curve(self) -> tuple[Floats, Floats]:
        """The mean prediction and the actual rate in each range."""
        sizes, clicks, expected = self._bins()
        return expected / sizes, clicks / sizes

    def roc_curve(self) -> tuple[Floats, Floats]:
        """The false and the true positive rate, as the threshold falls."""
        counts = self._histograms[:2, ::-1]
        passed = np.pad(counts[:, counts.any(axis=0)].cumsum(axis=1), [(0, 0), (1, 0)])
        false, true = passed / np.maximum(passed[:, -1:], np.finfo(float).tiny)
        return false, true


class RegressionScores:
    def __init__(self) -> None:
        self._sums = np.zeros(6)

    def add(
        self, labels: ArrayLike, predictions: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        y, p, w = _checked(labels, predictions, weights)
        self._sums += np.stack([np.ones_like(y), (p - y) ** 2, np.abs(p - y), y, p, y**2]) @ w

    def result(self) -> dict[str, float | None]:
        names, total = ("rmse", "mae", "actual_mean", "predicted_mean"), self._sums[0]
        if not total:
            return dict.fromkeys(names)
        squared, *others = (self._sums[1:5] / total).tolist()
        return dict(zip(names, [squared**0.5, *others], strict=True))

    def deviation(self) -> float:
        """The labels' standard deviation, which is the RMSE of the best constant."""
        total, _, _, labels, _, squares = self._sums.tolist()
        return math.sqrt(max(squares / total - (labels / total) ** 2, 0))


def by_label(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The first label's figures; and with several labels, each one's under "labels"."""
    return {**next(iter(results.values())), **({"labels": results} if len(results) > 1 else {})}


class ValidationScores:
    """For each of `Layout.tasks`. With groups, it holds 8 bytes an example and 8 a label."""

    def __init__(self, tasks: Mapping[str, str]) -> None:
        self.of_label = {
            name: BinaryScores() if kind == "binary" else RegressionScores()
            for name, kind in tasks.items()
        }
        self._grouped: list[tuple[NDArray[Any], ...]] = []

    def add(
        self,
        labels: NDArray[Any],
        predictions: NDArray[Any],
        weights: ArrayLike | None = None,
        groups: NDArray[np.int64] | None = None,
    ) -> None:
        """`[batch, labels]` twice. The group 0 is none."""
        for i, scores in enumerate(self.of_label.values()):
            scores.add(labels[:, i], predictions[:, i], weights)
        if groups is not None:
            self._grouped.append(tuple(each[groups != 0] for each in (groups, labels, predictions)))

    def result(self) -> dict[str, Any]:
        results: dict[str, dict[str, Any]] = {n: each.result() for n, each in self.of_label.items()}
        if self._grouped:
            groups, labels, predictions = map(np.concatenate, zip(*self._grouped, strict=True))
            if not len(groups):
                raise ValueError("No example has a value in the column of --group. Check its name.")
            for i, (name, scores) in enumerate(self.of_label.items()):
                if isinstance(scores, BinaryScores):
                    results[name] |= _group_auc(groups, labels[:, i], predictions[:, i])
        return by_label(results)


def _group_auc(groups: ArrayLike, labels: ArrayLike, predictions: ArrayLike) -> dict[str, Any]:
    found = user_auc(groups, labels, predictions, Job())  # the chief scores alone
    return {
        "group_auc": found["user_auc"] if found["users"] else None,
        "weighted_group_auc": found["weighted_user_auc"] if found["users"] else None,
        "groups": found["users"],
    }
