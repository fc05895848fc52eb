"""The Pull op, and its two halves."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_ps.ops import private_api
from tf_ps.ops.ids import Ids, as_ids, values_of, with_values
from tf_ps.ops.library import native_ops
from tf_ps.ops.placement import check_reachable, on_cpu, order_of
from tf_ps.table.table import Table


@dataclass(frozen=True)
class Pulled:
    """The rows of a batch's distinct keys.

    Attributes:
        keys: int64 `[n]`, without padding.
        rows: float32 `[n, width]`: show and click if `has_counts`, the wide weight if the table has
            one, and the vector.
        index: int32, shaped like the ids: each one's place in `keys`, or -1 for padding.
        epoch: Tells a later push whether the table was cleared or loaded in between.
    """

    table: Table
    keys: tf.Tensor
    rows: tf.Tensor
    index: Ids
    has_counts: bool
    epoch: tf.Tensor


@dataclass(frozen=True)
class Request:
    """All of a pull but its ids."""

    table: Table
    training: bool
    counts: bool

    @functools.cached_property
    def op_attributes(self) -> dict[str, Any]:
        own = {"training": self.training, "with_counts": self.counts}
        return {**own, **self.table._handle.op_attributes()}


# A graph, and for each of its coming pulls the request that was made for it, with the outputs.
_made_early: ContextVar[tuple[Any, Iterator[Any]] | None] = ContextVar("made_early", default=None)


@tf.autograph.experimental.do_not_convert
def pull(table: Table, ids: Any, *, training: bool = True, counts: bool = False) -> Pulled:
    """Reads the rows of dense, ragged or sparse `ids`. It sees this process's earlier pushes.

    An unknown key reads as its first values if `training`, and otherwise as zeros. `counts` also
    reads show and click, which the CVM columns need.
    """
    check_reachable(table)
    request = Request(table, training, counts)
    with on_cpu():
        ids = as_ids(ids)
        keys, index, rows, epoch = _early_outputs(request) or native_ops.tf_ps_pull(
            order_of(table), values_of(ids), **request.op_attributes
        )
    index.set_shape(values_of(ids).shape)
    rows.set_shape([None, 2 * counts + table._settings.width])
    return Pulled(table, keys, rows, with_values(ids, index), counts, epoch)


def deduplicate(table: Table, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The keys and the index, of plain int64 `ids`."""
    with on_cpu():
        return tuple(native_ops.tf_ps_dedup(ids, **table._handle.op_attributes()))


def fetch(request: Request, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows and the epoch."""
    with on_cpu():
        order = order_of(request.table)
        return tuple(native_ops.tf_ps_fetch(order, keys, **request.op_attributes))


@contextmanager
def made_early(requests: Sequence[Request | None], outputs: Sequence[Any]) -> Iterator[None]:
    """The pulls of the present graph are `requests`. Those that are not None get `outputs`."""
    given = iter(outputs)
    pairs = [(one, one and next(given)) for one in requests]
    token = _made_early.set((private_api.trace(), iter(pairs)))
    try:
        yield
    finally:
        _made_early.reset(token)


def _early_outputs(request: Request) -> Any:
    graph, coming = _made_early.get() or (None, iter(()))
    if graph is not private_api.trace():  # as within tf.cond
        return None
    expected, outputs = next(coming, (None, None))
    if expected is not None and expected != request:
        raise ValueError(
            f"`embed` read table '{expected.table.name}' when it was first traced, and now reads "
            f"'{request.table.name}' in its place or in another way. In a pipeline, it must make "
            "the same lookups each time."
        )
    return outputs
