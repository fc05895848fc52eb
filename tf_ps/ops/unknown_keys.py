"""Counts, within a graph, the keys that its lookups ask for and those that have no row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import tensorflow as tf

from tf_ps.graph.ids import Ids, splits_by


@dataclass
class KeyCounts:
    graph: tf.Graph
    features: list[str] = field(default_factory=list)
    _parts: list[tf.Tensor] = field(default_factory=list)

    def tensor(self) -> tf.Tensor:
        """`[features, 2]`: all keys but padding, and those that read as zeros."""
        return tf.concat([tf.zeros([0, 2], tf.int32), *self._parts], 0)


_counts: ContextVar[KeyCounts | None] = ContextVar("key counts", default=None)


@contextmanager
def counting() -> Iterator[KeyCounts]:
    """For the function that is being traced. Lookups in its branches and loops are left out."""
    token = _counts.set(counts := KeyCounts(tf.compat.v1.get_default_graph()))
    try:
        yield counts
    finally:
        _counts.reset(token)


def note(
    features: Sequence[str], ids: Ids, rows: Callable[[], tf.Tensor], index: tf.Tensor
) -> None:
    """Several `features` lie along axis 1 of the ids. `rows` and `index` are as a pull's."""
    counts = _counts.get()
    if counts is None or getattr(index, "graph", None) is not counts.graph:
        return
    is_unknown = tf.cast(tf.reduce_all(tf.equal(rows(), 0), 1), tf.int32)
    by_key = tf.pad(tf.stack([tf.ones_like(is_unknown), is_unknown], 1), [[1, 0], [0, 0]])
    flags = tf.gather(by_key, tf.reshape(index, [-1]) + 1)
    if len(features) == 1:
        bags = flags[:, None]
    elif isinstance(ids, tf.Tensor):
        bags = tf.reduce_sum(tf.reshape(flags, [tf.shape(ids)[0], len(features), -1, 2]), 2)
    else:
        ends = tf.gather(tf.cumsum(tf.pad(flags, [[1, 0], [0, 0]])), splits_by(ids, 2))
        bags = tf.reshape(ends[1:] - ends[:-1], [-1, len(features), 2])
    counts.features += features
    counts._parts.append(tf.reduce_sum(bags, 0))
