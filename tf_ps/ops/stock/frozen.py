"""Pull and FillCvm in stock ops, over a copy of the rows, for a SavedModel that needs no tf_ps."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps.ops.ids import as_ids, values_of, with_values
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.pulling import Pulled
from tf_ps.ops.stock.host_array import HostArray
from tf_ps.table import transfer
from tf_ps.table.table import Table, placed_of, settings_of

# Variables are not bound by the 2 GiB limit of a graph, but smaller ones load in less memory.
_VARIABLE_BYTES = 256 << 20

_state = threading.local()


class FrozenTable(tf.Module):
    """Keys in order, found by bisection, so that no key value is reserved."""

    def __init__(self, table: Table, with_counts: bool) -> None:
        super().__init__()
        self._padding_id, self._with_counts = table.padding_id, with_counts
        self._width = 2 * with_counts + settings_of(table).width
        per_variable = max(1, _VARIABLE_BYTES // (4 * self._width))
        self.blocks: list[HostArray] = []
        keys = [np.zeros(0, np.int64)]
        waiting = [np.zeros((1, self._width), np.float32)]  # row 0 is what an unknown key reads
        for block in transfer.scan(placed_of(table), with_state=False):
            keys.append(block["key"].astype(np.int64))
            counts = [block["show"], block["click"]] if with_counts else []
            waiting.append(np.column_stack([*counts, block["weights"]]).astype(np.float32))
            if sum(map(len, waiting)) >= per_variable:
                self._add_block(waiting)
        self._add_block(waiting)
        all_keys = np.concatenate(keys)
        order = np.argsort(all_keys)
        # A last entry that leads to row 0 catches every search that runs off the end.
        self.keys = HostArray(np.append(all_keys[order], np.iinfo(np.int64).max))
        self.places = HostArray(np.append(order + 1, 0))

    def _add_block(self, waiting: list[Any]) -> None:
        if waiting:
            self.blocks.append(HostArray(np.concatenate(waiting)))
            waiting.clear()

    def pull(self, table: Table, ids: Any) -> Pulled:
        ids = as_ids(ids)
        values = values_of(ids)
        keys, index = tf.unique(tf.reshape(values, [-1]))
        index = tf.reshape(index, tf.shape(values))
        if self._padding_id is not None:
            padding = np.uint64(self._padding_id).astype(np.int64)
            index = tf.where(tf.equal(values, padding), -1, index)
        found = tf.searchsorted(self.keys.read(), keys, out_type=tf.int64)
        known = tf.equal(self.keys.gather(found), keys)
        places = self.places.gather(found) * tf.cast(known, tf.int64)
        rows = self._gather(places)
        return Pulled(table, keys, rows, with_values(ids, index), self._with_counts, None)

    def _gather(self, places: tf.Tensor) -> tf.Tensor:
        if len(self.blocks) == 1:
            return self.blocks[0].gather(places)
        starts = np.cumsum([0, *(block.shape[0] for block in self.blocks[:-1])])
        owners = tf.searchsorted(starts, places, side="right") - 1
        positions = tf.dynamic_partition(tf.range(tf.size(places)), owners, len(starts))
        pieces = [
            block.gather(tf.gather(places, mine) - start)
            for block, start, mine in zip(self.blocks, starts, positions, strict=True)
        ]
        return tf.ensure_shape(tf.dynamic_stitch(positions, pieces), [None, self._width])


@contextmanager
def using(tables: Mapping[Table, FrozenTable]) -> Iterator[None]:
    """In this thread, layers read these copies instead of their tables."""
    _state.tables = tables
    try:
        yield
    finally:
        del _state.tables


def is_frozen(table: Table) -> bool:
    return table in getattr(_state, "tables", ())


def pull(table: Table, ids: Any) -> Pulled:
    with on_cpu():
        return _state.tables[table].pull(table, ids)


def fill_cvm(
    rows: tf.Tensor,
    index: tf.Tensor,
    splits: tf.Tensor,
    weights: tf.Tensor,
    extra: tf.Tensor,
    *,
    combiner: str,
    weighted: bool,
    has_counts: bool,
    cvm: bool,
    has_wide: bool,
    dim: int,
    slots: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The native op's twin, argument for argument."""
    flat = tf.reshape(index, [-1])
    if splits.shape != [0]:
        bags, count = tf.ragged.row_splits_to_segment_ids(splits), tf.size(splits) - 1
    elif combiner != "none":
        count = tf.reduce_prod(tf.shape(index)[:-1])
        bags = tf.repeat(tf.range(count), tf.shape(index)[-1])

    def pool(values: tf.Tensor) -> tf.Tensor:
        return values if combiner == "none" else tf.math.unsorted_segment_sum(values, bags, count)

    picked = tf.gather(tf.pad(rows, [[1, 0], [0, 0]]), flat + 1)
    factors = tf.cast(flat >= 0, tf.float32)[:, None]
    if weighted:
        factors *= tf.reshape(weights, [-1, 1])
    pooled = pool(picked[:, 2 * has_counts :] * factors)
    if combiner == "max":
        present = tf.where(factors > 0, picked[:, 2 * has_counts :], -np.inf)
        pooled = tf.where(
            pool(factors) > 0, tf.math.unsorted_segment_max(present, bags, count), 0.0
        )
    elif combiner in ("mean", "sqrtn"):
        total = pool(factors) if combiner == "mean" else tf.sqrt(pool(factors * factors))
        pooled *= tf.math.reciprocal_no_nan(total)
    deep = pooled[:, int(has_wide) :]
    if cvm:
        logs = tf.math.log1p(pool(picked[:, :2]))
        deep = tf.concat([logs[:, :1], logs[:, 1:] - logs[:, :1], deep], 1)
    deep = tf.reshape(deep, [-1, slots * (2 * cvm + dim)])
    if extra.shape[1]:
        deep = tf.concat([deep, extra], 1)
    wide = tf.reduce_sum(tf.reshape(pooled[:, 0], [-1, slots]), 1, keepdims=True)
    return deep, wide[:, : int(has_wide)]
