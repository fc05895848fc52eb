"""What `tf-ps train` reports: finer than metrics.ClickMetrics, whose buckets are Paddle's."""

import numpy as np
from numpy.typing import ArrayLike

# Even in the logit, so that rates near zero, where most of them are, stay apart.
_BUCKETS, _LOGIT_RANGE = 1 << 18, 17.0


class ValidationScores:
    def __init__(self) -> None:
        self._histograms = np.zeros((2, _BUCKETS))  # of negatives, and of positives
        self._log_loss = self._correct = 0.0

    def add(
        self, labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        y = np.ravel(labels).astype(np.float64)
        p = np.ravel(probabilities).astype(np.float64).clip(1e-7, 1 - 1e-7)
        w = np.ones_like(y) if weights is None else np.ravel(weights)
        if np.isnan(p).any():
            raise ValueError("The model predicts NaN. Look for extreme values among its numbers.")
        buckets = ((np.log(p / (1 - p)) / _LOGIT_RANGE + 1) * (_BUCKETS / 2)).astype(int)
        np.add.at(self._histograms[0], buckets, w * (1 - y))
        np.add.at(self._histograms[1], buckets, w * y)
        self._log_loss -= float(w @ (y * np.log(p) + (1 - y) * np.log1p(-p)))
        self._correct += float(w @ np.where(p > 0.5, y, 1 - y))

    def result(self) -> dict[str, float | None]:
        """The AUC is None unless both classes were seen."""
        negatives, positives = self._histograms
        total, pairs = self._histograms.sum(), negatives.sum() * positives.sum()
        in_order = positives @ (negatives.cumsum() - negatives / 2)
        return {
            "auc": float(in_order / pairs) if pairs else None,
            "log_loss": float(self._log_loss / total) if total else None,
            "accuracy": float(self._correct / total) if total else None,
        }
