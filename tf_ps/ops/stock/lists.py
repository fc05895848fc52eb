"""Ragged tensors rearranged in ops that ONNX and LiteRT have."""

import tensorflow as tf


def grouped(lists: tf.Tensor | tf.RaggedTensor, size: int, validate: bool) -> tf.RaggedTensor:
    """`size` of them to a row. TensorFlow's own count of the rows is a division of int64."""
    is_ragged = isinstance(lists, tf.RaggedTensor)
    count = tf.size(lists.row_splits) - 1 if is_ragged else tf.shape(lists)[0]
    rows = tf.cast(count // size, lists.row_splits.dtype if is_ragged else tf.int64)
    return tf.RaggedTensor.from_uniform_row_length(lists, size, rows, validate=validate)


def take(lists: tf.RaggedTensor, places: tf.Tensor) -> tf.RaggedTensor:
    """A slower tf.gather, for exports."""
    lengths = tf.gather(lists.row_lengths(), places)
    splits = tf.pad(tf.cumsum(lengths), [[1, 0]])
    moves = tf.repeat(tf.gather(lists.row_starts(), places) - splits[:-1], lengths)
    values = tf.gather(lists.values, moves + tf.range(splits[-1]))
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
