"""Cuts batches of dense, ragged and sparse tensors into runs of examples."""

from typing import Any

import tensorflow as tf

from tf_ps.compat.private_api import NoneTensorSpec
from tf_ps.graph.ids import size_of_axis
from tf_ps.graph.tracing import tensors_in


def _map(function: Any, batch: Any) -> Any:
    """Optional inputs, which are None or their spec, stay None."""
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None or isinstance(leaf, NoneTensorSpec) else function(leaf),
        batch,
    )


def as_tensors(batch: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, tf.experimental.Optional):  # as Keras passes None
            return None
        return leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)

    return _map(convert, batch)


def examples_in(batch: Any) -> tf.Tensor:
    first = next(leaf for leaf in tf.nest.flatten(batch) if leaf is not None)
    return tf.cast(size_of_axis(first, 0), tf.int64)


def share_of(batch: Any, index: int, count: int) -> Any:
    """The `index`th of `count` nearly equal runs of examples. The earlier ones are the longer."""
    if count == 1:
        return batch
    examples = examples_in(batch)
    start, stop = ((examples * i + count - 1) // count for i in (index, index + 1))
    return part_of(batch, start, stop)


def part_of(batch: Any, start: tf.Tensor, stop: tf.Tensor) -> Any:
    start, stop = tf.cast(start, tf.int64), tf.cast(stop, tf.int64)
    return _map(lambda leaf: _rows(leaf, start, stop), batch)


def _rows(leaf: Any, start: tf.Tensor, stop: tf.Tensor) -> Any:
    if isinstance(leaf, tf.SparseTensor):
        rest = leaf.dense_shape[1:]
        begin, size = tf.concat([[start], 0 * rest], 0), tf.concat([[stop - start], rest], 0)
        part = tf.sparse.slice(leaf, begin, size)
        part.set_shape([None, *leaf.shape[1:]])
        return part
    if not isinstance(leaf, tf.RaggedTensor):
        return leaf[start:stop]
    # Slicing it whole would forget which of its axes are uniform.
    splits = leaf.row_splits[start : stop + 1]
    first, last = (tf.cast(splits[i], tf.int64) for i in (0, -1))
    return _partitioned(_rows(leaf.values, first, last), splits - splits[0], leaf.shape[1])


def _partitioned(
    values: tf.Tensor | tf.RaggedTensor, splits: tf.Tensor, length: int | None
) -> tf.RaggedTensor:
    if length is None:
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    rows = tf.size(splits, splits.dtype) - 1
    length = tf.constant(length, splits.dtype)
    return tf.RaggedTensor.from_uniform_row_length(values, length, rows, validate=False)


def empty_batch(specs: Any) -> Any:
    return _map(_empty, specs)


def _empty(spec: tf.TypeSpec) -> tf.Tensor | tf.RaggedTensor | tf.SparseTensor:
    shape = [0, *(1 if size is None else size for size in spec.shape[1:])]
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensor(
            tf.zeros([0, len(shape)], tf.int64), tf.zeros([0], spec.dtype), shape
        )
    if not isinstance(spec, tf.RaggedTensorSpec):
        return tf.zeros(shape, spec.dtype)
    values = tf.zeros([0, *shape[spec.ragged_rank + 1 :]], spec.dtype)
    for axis in range(spec.ragged_rank, 0, -1):
        values = _partitioned(values, tf.zeros([1], spec.row_splits_dtype), spec.shape[axis])
    return values


def fingerprint(batch: Any) -> tf.Tensor:
    prints = [tf.fingerprint(tf.reshape(leaf, [1, -1])) for leaf in tensors_in(batch)]
    return tf.bitcast(tf.fingerprint(tf.concat(prints, 1))[0], tf.int64)
