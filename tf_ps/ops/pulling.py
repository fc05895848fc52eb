"""The Pull op."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_ps.graph.ids import Ids, as_ids, values_of, with_values
from tf_ps.graph.placement import check_reachable, on_cpu, order_of
from tf_ps.ops.library import native_ops
from tf_ps.table.table import Table, handle_of, settings_of


@dataclass(frozen=True)
class Pulled:
    """What `pull` returns: the rows of a batch's distinct keys.

    Attributes:
        table: Where they are from.
        keys: int64 `[n]`, without padding.
        rows: float32 `[n, width]`: show and click if `has_counts`, the wide weight if the table has
            one, and the vector.
        index: int32, shaped like the ids: each one's place in `keys`, or -1 for padding.
        has_counts: Whether the rows begin with show and click.
        epoch: The table's generation, by which a later push detects a clear or a load in between.

    Examples:
        >>> pulled = tf_ps.ops.pull(tf_ps.Table("ads", dim=4), np.array([7, 9, 7, 0]))
        >>> pulled.keys.numpy().tolist(), pulled.index.numpy().tolist()
        ([7, 9], [0, 1, 0, -1])
    """

    table: Table
    keys: tf.Tensor
    rows: tf.Tensor
    index: Ids
    has_counts: bool
    epoch: tf.Tensor


@tf.autograph.experimental.do_not_convert
def pull(table: Table, ids: Any, *, training: bool = True, counts: bool = False) -> Pulled:
    """Reads the rows of a batch's distinct ids, with all of this process's pushes applied.

    Args:
        table: The table to read.
        ids: int64 or uint64; dense, ragged or sparse.
        training: A key without a row reads as its initial values, and not as zeros.
        counts: Also reads show and click, which `fill_cvm(cvm=True)` needs.

    Returns:
        The distinct keys, their rows `[n, width]`, and each id's place among them.

    Raises:
        TypeError: The ids are not integers.

    Examples:
        >>> tf_ps.ops.pull(tf_ps.Table("ads", dim=4), np.array([7, 9, 7])).rows.shape
        TensorShape([2, 4])
    """
    check_reachable(table)
    with on_cpu():
        ids = as_ids(ids)
        keys, index, rows, generation = native_ops.tf_ps_pull(
            order_of(table),
            values_of(ids),
            training=training,
            with_counts=counts,
            **handle_of(table).op_attributes(),
        )
    index.set_shape(values_of(ids).shape)
    rows.set_shape([None, 2 * counts + settings_of(table).width])
    return Pulled(table, keys, rows, with_values(ids, index), counts, generation)
