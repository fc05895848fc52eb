"""Which slot ids are from. A list has one entry for all ids, or one for each place along axis 1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps.config.checks import integer
from tf_ps.graph.ids import Ids, no_splits, splits_by, values_of, with_values
from tf_ps.graph.placement import on_cpu
from tf_ps.ops.library import native_ops
from tf_ps.ops.pack import Pack, lines_of
from tf_ps.ops.pulling import Pulled, pull
from tf_ps.table.table import Table


def check_labels(slots: Any) -> tuple[int, ...]:
    labels = tuple(integer("slots", slot, 0, 2**31 - 1) for slot in np.ravel(slots).tolist())
    if not labels:
        raise ValueError("`slots` is empty. Give a number, or one for each place along axis 1.")
    return labels


def of_keys(pack: Pack, pulls: Sequence[tuple[int, Ids, Sequence[int]]]) -> tf.Tensor:
    """From the number, the index and the labels of some pulls. The others' keys get -1."""
    with on_cpu():
        regular, splits = no_splits(), []
        for _, index, labels in pulls:
            if len(labels) > 1:
                _check_axis(index, len(labels))
            splits.append(splits_by(index, 2) if len(labels) > 1 else regular)
        return native_ops.tf_ps_slots_of_keys(
            pack.keys,
            pack.places_input(),
            [values_of(index) for _, index, _ in pulls],
            splits,
            pulls=lines_of([(pull, *labels) for pull, _, labels in pulls]),
        )


def pull_apart(
    table: Table, ids: Ids, is_frozen: Sequence[bool], training: bool, counts: bool
) -> tuple[Pulled, Pulled]:
    """The ids that learn, and the frozen ones as outside training. To each, the rest is padding."""
    with on_cpu():
        values = values_of(ids)
        frozen = _for_each_id(ids, is_frozen)

        def part(chosen: tf.Tensor, training: bool) -> Pulled:
            places = tf.where(chosen)
            wanted = tf.gather_nd(values, places)
            pulled = pull(table, wanted, training=training, counts=counts)
            index = tf.tensor_scatter_nd_update(tf.fill(tf.shape(values), -1), places, pulled.index)
            return replace(pulled, index=with_values(ids, tf.ensure_shape(index, values.shape)))

        return part(~frozen, training), part(frozen, False)


def join(learning: Pulled, frozen: Pulled) -> Pulled:
    """The two halves of `pull_apart` as one, to fill from."""
    with on_cpu():
        theirs = values_of(frozen.index)
        index = tf.where(theirs < 0, values_of(learning.index), theirs + tf.size(learning.keys))
        return replace(
            learning,
            keys=tf.concat([learning.keys, frozen.keys], 0),
            rows=tf.concat([learning.rows, frozen.rows], 0),
            index=with_values(learning.index, index),
        )


def _for_each_id(ids: Ids, flags: Sequence[bool]) -> tf.Tensor:
    values = values_of(ids)
    if len(flags) == 1:
        return tf.fill(tf.shape(values), flags[0])
    _check_axis(ids, len(flags))
    if isinstance(ids, tf.Tensor):
        along_axis = tf.reshape(flags, [1, -1, *[1] * (ids.shape.rank - 2)])
        return tf.broadcast_to(along_axis, tf.shape(values))
    bags = tf.ragged.row_splits_to_segment_ids(splits_by(ids, 2))
    return tf.reshape(tf.gather(flags, bags % len(flags)), tf.shape(values))


def _check_axis(ids: Ids, slots: int) -> None:
    is_ragged = isinstance(ids, tf.RaggedTensor)
    rank = ids.ragged_rank + 1 if is_ragged else ids.shape.rank
    if rank < 2 + is_ragged or ids.shape[1] not in (None, slots):
        raise ValueError(
            f"`slots` has {slots} numbers, so the ids must have shape [batch, {slots}] or "
            f"[batch, {slots}, ids], but they have {ids.shape}."
        )
