"""Starts the pulls of coming batches from the input pipeline."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_ps.ops.ids import as_ids, values_of
from tf_ps.ops.library import native_ops
from tf_ps.settings.checks import integer
from tf_ps.table.table import Table


def prefetch_rows(
    dataset: tf.data.Dataset,
    table: Table,
    ids: Callable[[Any], Any] | None = None,
    *,
    depth: int = 1,
) -> tf.data.Dataset:
    """The same batches, whose rows are fetched while the steps before them train. Apply it last.

    A step's rows then lack up to `depth` of this process's latest updates, and never more than
    `depth + 1`: staler rows are pulled again. Nothing is lost, and no row is made or counted.

    Args:
        ids: Gives the ids that the table's layer will see, from a batch's `x`. By default they are
            `x["ids"]`, `x[0]` or `x` itself.
        depth: How many batches ahead to fetch.
    """
    depth = integer("depth", depth, 1, 64)

    def hinted(batch: Any) -> Any:
        x = batch[0] if isinstance(batch, tuple) else batch
        hint(table, (ids or _usual_ids)(x), depth + 1)
        return batch

    is_tuple = isinstance(dataset.element_spec, tuple)
    each = tf.autograph.experimental.do_not_convert(lambda *b: hinted(b if is_tuple else b[0]))
    options = tf.data.Options()
    # A hint is no state worth refusing to checkpoint an iterator for.
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return dataset.map(each).prefetch(depth).with_options(options)


def hint(table: Table, ids: Any, max_staleness: int, pulls: int = 1) -> None:
    """Starts the pull of `ids`, one of the `pulls` that a step makes."""
    attributes = table._handle.op_attributes()
    native_ops.tf_ps_prefetch(
        values_of(as_ids(ids)), max_staleness=max_staleness, pulls=pulls, **attributes
    )


def _usual_ids(x: Any) -> Any:
    if isinstance(x, Mapping):
        if "ids" not in x:
            raise ValueError(f"Say which of {sorted(x)} are the ids: ids=lambda x: x[...].")
        return x["ids"]
    return x[0] if isinstance(x, tuple) else x
