"""Starts the pulls of coming batches from the input pipeline."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ps.config.checks import integer
from tf_ps.graph.ids import as_ids, values_of
from tf_ps.layers.embedding_collection import EmbeddingCollection
from tf_ps.ops.library import native_ops
from tf_ps.table.table import Table, handle_of


class _Hints(NamedTuple):
    source: tf.data.Dataset
    wanted: list[Callable[[Any], list[tuple[Table, Any]]]]  # each from `x` to tables and their ids
    depth: int


_hinted: weakref.WeakKeyDictionary[tf.data.Dataset, _Hints] = weakref.WeakKeyDictionary()


def prefetch_rows(
    dataset: tf.data.Dataset,
    table: Table | EmbeddingCollection,
    ids: Callable[[Any], Any] | None = None,
    *,
    depth: int = 1,
) -> tf.data.Dataset:
    """Fetches the rows of coming batches while the present step trains. Apply it last.

    A step's rows then lack up to `depth` of this process's latest updates, and never more than
    `depth + 1`: staler rows are pulled again. Nothing is lost, and no row is made or counted.

    Apply it again to its own result for more tables or features. All are then fetched in one
    request to each server, at the least of the depths.

    Args:
        dataset: The batches for `fit`.
        table: A table, or a collection for all of its features.
        ids: Gives the ids that the layer will see, from a batch's `x`. By default they are
            `x["ids"]`, `x[0]` or `x` itself, and for a collection the entries of `x`.
        depth: How many batches ahead to fetch.

    Returns:
        A dataset of the same batches.

    Raises:
        TypeError: `table` is neither a Table nor an EmbeddingCollection.
        ValueError: A batch lacks one of the collection's features.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> batches = tf.data.Dataset.from_tensor_slices((ids, labels)).batch(1)
        >>> history = model.fit(tf_ps.data.prefetch_rows(batches, table), shuffle=False, verbose=0)
        >>> len(table)
        3
    """

    def wanted(x: Any) -> list[tuple[Table, Any]]:
        if isinstance(table, Table):
            return [(table, (ids or _usual_ids)(x))]
        given = ids(x) if ids else x
        if missing := [
            n for n in table.features if not isinstance(given, Mapping) or n not in given
        ]:
            raise ValueError(f"The batch lacks the feature '{missing[0]}'. Give ids=lambda x: ...")
        return [(feature.table, given[name]) for name, feature in table.features.items()]

    if not isinstance(table, Table | EmbeddingCollection):
        raise TypeError(f"`table` must be a Table or an EmbeddingCollection, but is {table!r}.")
    depth = integer("depth", depth, 1, 64)
    # A buffer for each call would leave the first table's rows too stale to be used.
    earlier = _hinted.get(dataset) or _Hints(dataset, [], depth)
    hints = _Hints(earlier.source, [*earlier.wanted, wanted], min(depth, earlier.depth))
    _hinted[result := _with_hints(hints)] = hints
    return result


def _with_hints(hints: _Hints) -> tf.data.Dataset:
    def hinted(batch: Any) -> Any:
        x = batch[0] if isinstance(batch, tuple) else batch
        pairs = [pair for wanted in hints.wanted for pair in wanted(x)]
        native_ops.tf_ps_prefetch(
            [values_of(as_ids(ids)) for _, ids in pairs],
            tables="\n".join(handle_of(table).op_line() for table, _ in pairs),
            max_staleness=hints.depth + 1,
        )
        return batch

    is_tuple = isinstance(hints.source.element_spec, tuple)
    each = tf.autograph.experimental.do_not_convert(lambda *b: hinted(b if is_tuple else b[0]))
    options = tf.data.Options()
    # A hint is no state worth refusing to checkpoint an iterator for.
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return hints.source.map(each).prefetch(hints.depth).with_options(options)


def _usual_ids(x: Any) -> Any:
    if isinstance(x, Mapping):
        if "ids" not in x:
            raise ValueError(f"Say which of {sorted(x)} are the ids: ids=lambda x: x[...].")
        return x["ids"]
    return x[0] if isinstance(x, tuple) else x
