"""Dense, ragged and sparse ids, taken apart for the ops and put together again."""

import math
from typing import Any, TypeAlias

import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.graph import rounded_ids

Ids: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor


def as_ids(ids: Any) -> Ids:
    """The same ids as int64 bits, with a sparse tensor's in row-major order."""
    if not isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
        ids = tf.convert_to_tensor(ids, dtype_hint=None if hasattr(ids, "dtype") else tf.int64)
    ids = without_placeholder_floats(ids)
    if ids.dtype == tf.string:
        raise TypeError("`ids` are strings. Make keys of them with tf_ps.layers.FeatureKeys.")
    if not ids.dtype.is_integer:
        raise TypeError(
            f"`ids` must be int64 or uint64, but are {ids.dtype.name}, which rounds large ids. "
            'Declare the input as keras.Input(..., dtype="int64"), also in a Sequential. '
            + rounded_ids.ADVICE
        )
    if ids.shape.rank is None:
        raise ValueError("`ids` must have a known rank. Give the dataset's tensors a shape.")
    ids = unless_rounded(ids)
    to_int64 = tf.bitcast if ids.dtype == tf.uint64 else tf.cast
    ids = with_values(ids, to_int64(values_of(ids), tf.int64))
    return tf.sparse.reorder(ids) if isinstance(ids, tf.SparseTensor) else ids


def unless_rounded(ids: Ids) -> Ids:
    """The same ids, behind a check if they were cast from floats."""
    if not (checks := rounded_ids.checks_of(values_of(ids))):
        return ids
    with tf.control_dependencies(checks):
        return with_values(ids, tf.identity(values_of(ids)))


def without_placeholder_floats(ids: Ids) -> Ids:
    """Keras rebuilds a subclassed model from shapes alone, by tracing it with float32."""
    if ids.dtype.is_floating and private_api.in_symbolic_scope():
        return with_values(ids, tf.cast(values_of(ids), tf.int64))
    return ids


def values_of(ids: Ids) -> tf.Tensor:
    if isinstance(ids, tf.RaggedTensor):
        return ids.flat_values
    return ids.values if isinstance(ids, tf.SparseTensor) else ids


def with_values(ids: Ids, values: tf.Tensor) -> Ids:
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(values)
    return ids.with_values(values) if isinstance(ids, tf.SparseTensor) else values


def size_of_axis(ids: Ids, axis: int) -> tf.Tensor | int:
    """A Python number where it is known, and otherwise an int64 scalar."""
    if ids.shape[axis] is not None:
        return ids.shape[axis]
    if isinstance(ids, tf.SparseTensor):
        return ids.dense_shape[axis]
    if isinstance(ids, tf.RaggedTensor):
        return ids.nrows(tf.int64) if axis == 0 else ids.bounding_shape(axis, out_type=tf.int64)
    return tf.shape(ids, tf.int64)[axis]


def no_splits() -> tf.Tensor:
    return tf.zeros([0], tf.int64)


def splits_by(ids: Ids, axes: int) -> tf.Tensor:
    """Where each place along the first `axes` axes begins among the values. Empty if regular."""
    if isinstance(ids, tf.SparseTensor):
        place: tf.Tensor | int = 0
        for axis in range(axes):
            place = place * ids.dense_shape[axis] + ids.indices[:, axis]
        places = math.prod(ids.dense_shape[axis] for axis in range(axes))
        return tf.searchsorted(place, tf.range(places + 1), out_type=tf.int64)
    if not isinstance(ids, tf.RaggedTensor):
        return no_splits()
    splits, *inner = (tf.cast(one, tf.int64) for one in ids.nested_row_splits[axes - 1 :])
    for deeper in inner:
        splits = tf.gather(deeper, splits)
    if ids.flat_values.shape.rank == 1:
        return splits
    return splits * tf.reduce_prod(tf.shape(ids.flat_values, tf.int64)[1:])


def pooling_splits(ids: Ids) -> tf.Tensor:
    """The bags along the last axis."""
    if isinstance(ids, tf.RaggedTensor) and ids.flat_values.shape.rank > 1:
        return no_splits()
    return splits_by(ids, ids.shape.rank - 1)


def arrange(ids: Ids, lines: tf.Tensor, pooled: bool) -> tf.Tensor | tf.RaggedTensor:
    """Gives `lines`, one for each bag or each id, the shape of the ids.

    Only unpooled ragged ids give a ragged result. Elsewhere what is absent is zeros.
    """
    width, axes = lines.shape[-1], ids.shape.rank - pooled
    if isinstance(ids, tf.SparseTensor) and not pooled:
        dense = tf.scatter_nd(ids.indices, lines, tf.concat([ids.dense_shape, [width]], 0))
        return tf.ensure_shape(dense, [*ids.shape, width])
    if isinstance(ids, tf.RaggedTensor) and not pooled:
        return ids.with_flat_values(arrange(ids.flat_values, lines, pooled))
    if isinstance(ids, tf.RaggedTensor) and None in ids.shape[1:axes]:
        if ids.flat_values.shape.rank > 1:
            return ids.with_flat_values(arrange(ids.flat_values, lines, pooled)).to_tensor()
        outer = ids.nested_row_splits[:-1]
        return tf.RaggedTensor.from_nested_row_splits(lines, outer, validate=False).to_tensor()
    if axes == 1 and ids.shape[0] is None:  # a line is an example already
        return lines
    sizes = [size_of_axis(ids, axis) for axis in range(axes)]
    shape = tf.stack([tf.cast(size, tf.int64) for size in (*sizes, width)])
    return tf.ensure_shape(tf.reshape(lines, shape), [*ids.shape[:axes], width])


def check_weights_kind(ids: Ids, weights: Ids) -> None:
    kinds = [next((k for k in _COMPOSITE if isinstance(x, k)), tf.Tensor) for x in (ids, weights)]
    if kinds[0] is not kinds[1]:
        raise TypeError(
            f"`weights` must be a {kinds[0].__name__} like the ids, but is a {kinds[1].__name__}."
        )


def weights_like(ids: Ids, weights: Ids) -> tf.Tensor:
    """One float for each of the ids' values."""
    check_weights_kind(ids, weights)
    if isinstance(ids, tf.SparseTensor):
        weights = tf.sparse.reorder(weights)
        pairs = [(ids.indices, weights.indices)]
    elif isinstance(ids, tf.RaggedTensor):
        pairs = list(zip(ids.nested_row_splits, weights.nested_row_splits, strict=False))
    else:
        pairs = []
    message = "`weights` must have a value for each id, in the same places."
    checks = [tf.debugging.assert_equal(a, tf.cast(b, a.dtype), message) for a, b in pairs]
    with tf.control_dependencies([check for check in checks if check is not None]):
        return tf.identity(tf.cast(values_of(weights), tf.float32))


_COMPOSITE = (tf.RaggedTensor, tf.SparseTensor)
