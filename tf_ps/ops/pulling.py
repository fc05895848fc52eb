"""The Pull op."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_ps.ops.ids import Ids, as_ids, values_of, with_values
from tf_ps.ops.library import native_ops
from tf_ps.ops.placement import check_reachable, on_cpu, order_of
from tf_ps.table.table import Table, handle_of, settings_of


@dataclass(frozen=True)
class Pulled:
    """The rows of a batch's distinct keys.

    Attributes:
        keys: int64 `[n]`, without padding.
        rows: float32 `[n, width]`: show and click if `has_counts`, the wide weight if the table has
            one, and the vector.
        index: int32, shaped like the ids: each one's place in `keys`, or -1 for padding.
        epoch: The table's generation, which tells a later push of a clear or a load in between.
    """

    table: Table
    keys: tf.Tensor
    rows: tf.Tensor
    index: Ids
    has_counts: bool
    epoch: tf.Tensor


@tf.autograph.experimental.do_not_convert
def pull(table: Table, ids: Any, *, training: bool = True, counts: bool = False) -> Pulled:
    """Reads the rows of dense, ragged or sparse `ids`. It sees this process's earlier pushes.

    An unknown key reads as its first values if `training`, and otherwise as zeros. `counts` also
    reads show and click, which the CVM columns need.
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
