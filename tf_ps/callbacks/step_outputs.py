"""Brings values from within a step to Python."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_ps.graph.placement import on_cpu


def send_to_python(
    values: Any, receive: Callable[[Any], None], wanted: Callable[[], bool] = lambda: True
) -> None:
    """Calls `receive` with the values of a nest of tensors, in one of TensorFlow's threads.

    Dense ones become arrays, and ragged ones `(values, offsets of the examples)`.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, tf.SparseTensor):
            rows = value.indices[:, 0]
            return value.values, tf.searchsorted(rows, tf.range(value.dense_shape[0] + 1))
        if isinstance(value, tf.RaggedTensor):
            by_example = value.merge_dims(1, -1)
            return plain(by_example.values), by_example.row_splits
        return tf.cast(value, tf.float32) if value.dtype == tf.bfloat16 else value

    nest = tf.nest.map_structure(plain, values)
    shape = tf.nest.map_structure(lambda _: None, nest)

    def call(*arrays: Any) -> None:
        if not wanted():
            return
        # Copies, because TensorFlow reuses the memory.
        own = [each.copy() if hasattr(each, "copy") else each for each in arrays]
        receive(tf.nest.pack_sequence_as(shape, own))

    with on_cpu():
        tf.numpy_function(call, [tf.stop_gradient(each) for each in tf.nest.flatten(nest)], [])
