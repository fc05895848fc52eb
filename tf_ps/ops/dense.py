"""A dense table's pull and push, inside a graph."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tf_ps.graph.placement import on_cpu
from tf_ps.ops.pack import Pack
from tf_ps.ops.pulling import pull
from tf_ps.ops.pushing import Contribution, push_all
from tf_ps.table.dense import BLOCK, DenseTable, all_keys, blocks_of, keys_by_array


def pull_dense(table: DenseTable) -> tuple[list[tf.Tensor], tf.Tensor]:
    """The arrays, and the generation that a push of their gradients must carry."""
    pulled = pull(blocks_of(table), all_keys(table).astype(np.int64), training=False)
    with on_cpu():
        blocks = tf.split(pulled.rows, [len(each) for each in keys_by_array(table)])
        arrays = [
            tf.reshape(tf.reshape(rows, [-1])[: int(np.prod(shape))], shape)
            for rows, shape in zip(blocks, table.shapes, strict=True)
        ]
    return arrays, pulled.epoch


def push_dense(
    table: DenseTable, gradients: Mapping[int, tf.Tensor], generation: tf.Tensor
) -> None:
    """One update of the arrays at these places. The others stay, with their optimiser state."""
    with on_cpu():
        pieces = []
        for place, gradient in gradients.items():
            pieces.append(tf.reshape(tf.cast(tf.convert_to_tensor(gradient), tf.float32), [-1]))
            pieces.append(tf.zeros(-int(np.prod(table.shapes[place])) % BLOCK))
        keys = np.concatenate([keys_by_array(table)[place] for place in gradients]).astype(np.int64)
        counts = np.tile(np.array([1, 0], np.float32), (len(keys), 1))
        rows = tf.reshape(tf.concat(pieces, 0), [-1, BLOCK])
        pack = Pack(tf.constant(keys), generation)
        part = Contribution({0: blocks_of(table)}, pack, rows, tf.constant(counts), tf.ones([]))
    push_all([part])
