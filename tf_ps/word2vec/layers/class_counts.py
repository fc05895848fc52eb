"""How often each class occurs, as an argument and in a layer's config."""

import base64
import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Counts = NDArray[np.float64]


def as_counts(counts: ArrayLike) -> Counts:
    """From numbers, or from what `to_config` made of them."""
    if isinstance(counts, str):
        counts = np.frombuffer(zlib.decompress(base64.b64decode(counts)), "<f8")
    array = np.array(counts, np.float64)
    if array.ndim != 1 or len(array) < 2:
        raise ValueError(
            f"`counts` must hold a number for each of two or more classes, but has shape "
            f"{array.shape}."
        )
    if len(bad := np.flatnonzero(~(np.isfinite(array) & (array > 0)))):
        raise ValueError(
            f"`counts` must be positive and finite, but class {bad[0]} has {array[bad[0]]:g}. "
            "Give a class that was never seen a count of 1."
        )
    return array


def to_config(counts: Counts) -> str:
    """Keras walks a list in a config item by item, which takes minutes for millions."""
    return base64.b64encode(zlib.compress(counts.astype("<f8").tobytes())).decode()
