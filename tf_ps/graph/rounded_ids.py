"""Refuses ids that were floats on their way to a layer, and too large to be exact there.

Keras casts whatever it is given to the dtype of the Input, so the layer itself sees integers. Ids
that were integers all along add no op to a graph.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps.compat import private_api

ADVICE = (
    "Keep ids as integers from the source on: pandas makes floats of a column with missing values "
    '(read it with dtype="Int64", then fillna(0).astype("int64")), and of a frame that mixes int64 '
    'with uint64 or float columns (pass the id columns alone, with astype("int64")).'
)

_EXACT_BITS = {tf.bfloat16: 8, tf.float16: 11, tf.float32: 24, tf.float64: 53}
_INPUTS = ("Placeholder", "IteratorGetNext", "OptionalGetValue")
_SIZES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_MOVES = (
    *("Cast", "ConcatV2", "EnsureShape", "ExpandDims", "GatherV2", "Identity", "Pack", "Reshape"),
    *("Slice", "Split", "SplitV", "Squeeze", "StridedSlice", "Transpose", "Unpack"),
)


def checks_of(ids: tf.Tensor) -> list[tf.Operation]:
    """Raises if the values are at hand. Otherwise, gives the assertions that a graph needs."""
    if not ids.dtype.is_integer or private_api.in_symbolic_scope():
        return []
    if not tf.is_symbolic_tensor(ids):
        _check_values(ids)
        return []
    checks = []
    for floats in _floats_behind(ids):
        _check_arrays_of_fit(floats)
        limit = tf.constant(2.0 ** _EXACT_BITS[floats.dtype], floats.dtype)
        are_exact = tf.reduce_all(tf.abs(floats) < limit)
        checks.append(tf.raw_ops.Assert(condition=are_exact, data=[_message(floats.dtype)]))
    return checks


def _message(dtype: tf.DType) -> str:
    return (
        f"The ids passed through {dtype.name}, which is exact only below 2**{_EXACT_BITS[dtype]}, "
        f"and some are larger or NaN, so different ids would share a row. {ADVICE}"
    )


def _float_type(values: Any) -> tf.DType | None:
    """A frame has no dtype until it is made an array."""
    dtype = values.dtype if hasattr(values, "dtype") else np.asarray(values[:0]).dtype
    return next((each for each in _EXACT_BITS if each.name == getattr(dtype, "name", dtype)), None)


def _too_large(values: Any, dtype: tf.DType) -> Any:
    """Of an array or a frame. None are, unless NumPy makes floats of it."""
    if isinstance(values, tf.RaggedTensor | tf.SparseTensor):
        return _too_large(values.values, dtype)
    if _float_type(values) is None:
        return np.zeros(0)
    floats = np.asarray(values)
    return floats[~(np.abs(floats) < 2.0 ** _EXACT_BITS[dtype])]


def _check_values(ids: tf.Tensor) -> None:
    """Eagerly there is no graph to follow, but the ids can be found among the model's floats."""
    for given in private_api.arrays_given():
        if (dtype := _float_type(given)) is None or not len(suspects := _too_large(given, dtype)):
            continue
        values = ids.numpy()
        large = values[np.abs(values.astype(np.float64)) >= 2.0 ** _EXACT_BITS[dtype]]
        if len(large) and np.isin(large, tf.cast(suspects, ids.dtype).numpy()).all():
            raise ValueError(_message(dtype))


def _check_arrays_of_fit(floats: tf.Tensor) -> None:
    """Better before the first step than in the middle of an epoch."""
    if floats.op.type not in _INPUTS or not floats.shape[1:].is_fully_defined():
        return
    width = floats.shape[1:].num_elements()
    fitting = [
        _too_large(array, floats.dtype)
        for array in private_api.arrays_given()
        if None not in array.shape and math.prod(array.shape[1:]) == width
    ]
    if fitting and all(map(len, fitting)):
        raise ValueError(_message(floats.dtype))


def _floats_behind(ids: tf.Tensor) -> Iterator[tf.Tensor]:
    """Those that were given, or were integers. Computed ones, as for buckets, mean no id."""
    for tensor in _ancestors(ids, lambda each: not each.dtype.is_floating):
        if tensor.op.type == "Cast" and (source := tensor.op.inputs[0]).dtype in _EXACT_BITS:
            moved = list(_ancestors(source, lambda each: each.dtype.is_floating, _MOVES))
            if any(each.op.type in _INPUTS or _was_an_integer(each) for each in moved):
                yield source


def _was_an_integer(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "Cast" and tensor.op.inputs[0].dtype.is_integer


def _ancestors(
    tensor: tf.Tensor, wanted: Callable[[tf.Tensor], bool], through: tuple[str, ...] = ()
) -> Iterator[tf.Tensor]:
    """The tensor, and the wanted ones that its values come from, also outside a branch or loop."""
    todo, seen = [tensor], set()
    while todo:
        if id(each := todo.pop()) in seen or not wanted(each) or each.dtype == tf.bool:
            continue
        seen.add(id(each))
        yield each
        if each.op.type == "Placeholder":
            captures = getattr(each.graph, "captures", ())
            todo += [out for out, own in captures if own is each and tf.is_symbolic_tensor(out)]
        elif each.op.type not in _SIZES and (not through or each.op.type in through):
            todo += each.op.inputs
