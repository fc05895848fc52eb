"""Users' keys and numbers as the arrays that native code takes, without silent rounding."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray


def as_keys(keys: ArrayLike) -> NDArray[np.uint64]:
    """Negative keys stand for their 64 bits, as they do in an int64 tensor."""
    array = np.asarray(keys)
    if array.dtype.kind in "fO" and (array.dtype == object or not hasattr(keys, "dtype")):
        # NumPy makes floats of a list that mixes keys below and above 2**63.
        exact = np.asarray(keys, dtype=object)
        if all(isinstance(key, numbers.Integral) for key in exact.flat):
            for key in exact.flat:
                if not -(2**63) <= int(key) < 2**64:
                    raise ValueError(f"The key {key} does not fit in 64 bits.")
            array = np.array([int(key) % 2**64 for key in exact.flat], np.uint64)
            array = array.reshape(exact.shape)
    if array.dtype.kind not in "iu" and array.size:
        advice = (
            "Floats round large ids: keep them int64 or uint64 from the start."
            if array.dtype.kind == "f"
            else "tf_ps.layers.FeatureKeys makes keys of other values."
        )
        raise TypeError(f"`keys` must be integers, but are {array.dtype}. {advice}")
    if array.dtype == np.int64:
        array = array.view(np.uint64)
    return np.asarray(array, np.uint64, order="C")


def as_rows(
    name: str, values: ArrayLike, keys: NDArray[np.uint64], width: int
) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        array = np.asarray(values, np.float32, order="C")
    if array.shape != (*keys.shape, width) and (array.size or keys.size):
        raise ValueError(
            f"`{name}` must have shape {(*keys.shape, width)}, a row for each key with the wide "
            f"weight first if there is one, but has {array.shape}."
        )
    return array.reshape(-1, width)


def per_key(
    name: str, values: ArrayLike, keys: NDArray[np.uint64], dtype: DTypeLike
) -> NDArray[Any]:
    """One value for each key, from as many or from a single one."""
    array = np.asarray(values)
    if array.size != 1 and array.shape not in (keys.shape, (*keys.shape, 1)):
        raise ValueError(f"`{name}` must have shape {keys.shape}, but has {array.shape}.")
    return np.broadcast_to(array.reshape(-1).astype(dtype), keys.size)


def as_slots(slots: ArrayLike, keys: NDArray[np.uint64]) -> NDArray[np.int32]:
    given = per_key("slot", slots, keys, np.float64)
    if len(bad := given[~((given == np.rint(given)) & (given >= -(2**31)) & (given < 2**31))]):
        raise ValueError(f"`slot` must be whole numbers that fit an int32, but has {bad[0]:.12g}.")
    return given.astype(np.int32)
