"""Pull and FillCvm in stock ops, over a copy of the rows, for a SavedModel that needs no tf_ps."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from tf_ps.graph.ids import Ids, as_ids, values_of, with_values
from tf_ps.graph.placement import on_cpu
from tf_ps.ops.pulling import Pulled
from tf_ps.ops.stock.frozen_table import FrozenTable
from tf_ps.table.table import Table

_state = threading.local()


@contextmanager
def using(tables: Mapping[Table, FrozenTable]) -> Iterator[None]:
    """In this thread, layers read these copies instead of their tables."""
    _state.tables = tables
    try:
        yield
    finally:
        del _state.tables


def is_exporting() -> bool:
    return hasattr(_state, "tables")


def is_frozen(table: Table) -> bool:
    return table in getattr(_state, "tables", ())


def pull(table: Table, ids: Ids) -> Pulled:
    copy = _state.tables[table]
    with on_cpu():
        ids = as_ids(ids)
        values = values_of(ids)
        keys, index = tf.unique(tf.reshape(values, [-1]))
        index = tf.reshape(index, tf.shape(values))
        if table.padding_id is not None:
            padding = np.uint64(table.padding_id).astype(np.int64)
            index = tf.where(tf.equal(values, padding), -1, index)
        rows = copy.rows_of(keys)
    return Pulled(table, keys, rows, with_values(ids, index), copy.with_counts, None)


def log1p(values: tf.Tensor) -> tf.Tensor:
    """ONNX has no such op."""
    return tf.math.log(1 + values) if is_exporting() else tf.math.log1p(values)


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
        # No infinity, since tf2onnx makes a product of `where`.
        present = tf.where(factors > 0, picked[:, 2 * has_counts :], tf.float32.min)
        most = tf.maximum(tf.math.unsorted_segment_max(present, bags, count), tf.float32.min)
        pooled = tf.where(pool(factors) > 0, most, 0.0)
    elif combiner in ("mean", "sqrtn"):
        total = pool(factors) if combiner == "mean" else tf.sqrt(pool(factors * factors))
        pooled *= tf.math.reciprocal_no_nan(total)
    deep = pooled[:, int(has_wide) :]
    if cvm:
        logs = log1p(pool(picked[:, :2]))
        deep = tf.concat([logs[:, :1], logs[:, 1:] - logs[:, :1], deep], 1)
    deep = tf.reshape(deep, [-1, slots * (2 * cvm + dim)])
    if extra.shape[1]:
        deep = tf.concat([deep, extra], 1)
    wide = tf.reduce_sum(tf.reshape(pooled[:, 0], [-1, slots]), 1, keepdims=True)
    return deep, wide[:, : int(has_wide)]
