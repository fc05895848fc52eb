"""How well each user's own examples are ranked."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tf_ps.jobs.job import Job, current_job
from tf_ps.storage.records import servers_of
from tf_ps.table.arrays import as_keys

_EXAMPLE = np.dtype([("user", "<u8"), ("prediction", "<f8"), ("clicked", "?")])


def user_auc(
    users: ArrayLike, labels: ArrayLike, predictions: ArrayLike, job: Job | None = None
) -> dict[str, float]:
    """Computes the exact AUC within each user's examples, and averages it over the users.

    Users count if they have both classes. All workers of the job call it with their own examples; a
    user's may be on several.

    Args:
        users: `[examples]` of 64-bit ids. `layers.FeatureKeys` makes them from text.
        labels: `[examples]`. Above 0 is a click, and an example with a label below 0 is left out.
        predictions: `[examples]`.
        job: By default the job that this process has joined, or else this process alone.

    Returns:
        The plain mean, the mean weighted by the users' examples, and how many users counted. With
        none, the means are NaN.

    Raises:
        ValueError: The lengths differ, or a prediction is NaN.

    Examples:
        >>> users, labels = [7, 7, 7, 8, 8, 9], [1, 0, 0, 1, 0, 1]
        >>> tf_ps.metrics.user_auc(users, labels, [0.9, 0.1, 0.2, 0.3, 0.4, 0.5])
        {'user_auc': 0.5, 'weighted_user_auc': 0.6, 'users': 2}
    """
    job = job or current_job()
    ids, label, predicted = as_keys(users).reshape(-1), np.ravel(labels), np.ravel(predictions)
    if not len(ids) == len(label) == len(predicted):
        raise ValueError(
            f"There are {len(ids)} users, {len(label)} labels and {len(predicted)} predictions, "
            "where each example needs one of each."
        )
    if np.isnan(predicted).any():
        raise ValueError("Some predictions are NaN, so they cannot be ranked.")
    examples = np.empty(len(ids), _EXAMPLE)
    examples["user"], examples["prediction"], examples["clicked"] = ids, predicted, label > 0
    examples = examples[label >= 0]
    owners = servers_of(examples["user"], job.workers)
    outgoing = [examples[owners == worker].tobytes() for worker in range(job.workers)]
    aucs, sizes = _by_user(np.frombuffer(b"".join(job.exchange("user auc", outgoing)), _EXAMPLE))
    plain, weighted, count, total = job.sum(
        "user auc", [aucs.sum(), aucs @ sizes, len(aucs), sizes.sum()]
    )
    return {
        "user_auc": float(plain / count) if count else float("nan"),
        "weighted_user_auc": float(weighted / total) if count else float("nan"),
        "users": int(count),
    }


def _by_user(examples: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """From the ranks of the clicks, with tied predictions sharing the mean of theirs."""
    if not len(examples):
        return np.zeros(0), np.zeros(0)
    examples = examples[np.lexsort((examples["prediction"], examples["user"]))]
    new_user = np.append(True, examples["user"][1:] != examples["user"][:-1])
    new_value = new_user | np.append(
        True, examples["prediction"][1:] != examples["prediction"][:-1]
    )
    user, tie = new_user.cumsum() - 1, new_value.cumsum() - 1
    middle_of_tie = np.flatnonzero(new_value) + (np.bincount(tie) - 1) / 2
    ranks = middle_of_tie[tie] - np.flatnonzero(new_user)[user]
    sizes, clicks = np.bincount(user), np.bincount(user, examples["clicked"])
    in_order = np.bincount(user, ranks * examples["clicked"]) - clicks * (clicks - 1) / 2
    pairs = clicks * (sizes - clicks)
    return in_order[pairs > 0] / pairs[pairs > 0], sizes[pairs > 0]
