"""The keys under which a table holds the rows of raw values."""

import numbers
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.data.formats.cells import Cells, is_list
from tf_ps.data.formats.tabular import TabularFeatures, whole_ids
from tf_ps.data.layout import Column, Layout, listing
from tf_ps.ops.stock.feature_keys import column_salts, feature_keys
from tf_ps.table.arrays import as_keys


def keys_of(column: str, values: Any, layout: Layout | None = None) -> NDArray[np.uint64]:
    """The key of each raw value of a column, of the type that `Table.rows` gives, so they join.

    Args:
        column: Its name.
        values: A list, an array or a pandas Series, with one value in each place.
        layout: That with which the logs were read. The keys are then those of `read`: 7.0 is 7,
            shared columns have the same keys, and a slot file's ids stay as they are. Without it,
            they are those of `FeatureKeys(column)`.

    Returns:
        uint64 of shape `[len(values)]`. A missing or empty value gives the padding id 0.

    Raises:
        ValueError: The layout makes no keys of this column, or the readers would refuse a value.
        TypeError: `values` is no list of values, or has floats and there is no layout.

    Examples:
        >>> keys = tf_ps.data.keys_of("user", [196, 7])
        >>> table = tf_ps.Table("users", dim=2)
        >>> table.assign(keys[:1], [[1, 2]])
        >>> table.rows(keys)["key"].to_pylist() == keys[:1].tolist()
        True
    """
    cells = Cells({column: _as_array(values)}, lambda: ())
    if layout is not None and column not in layout.slots:
        raise ValueError(
            f"No column {column!r} has keys. Those that do are {listing(layout.slots)}."
        )
    if not len(cells):
        return np.zeros(0, np.uint64)
    with tf.device("CPU"):
        if layout is None:
            keys = _feature_keys(column, cells)
        elif layout.tabular:
            alone = Column(column, key_space=layout.column(column).key_space)
            keys = TabularFeatures(Layout("csv", (alone,)))(cells)["ids"][:, 0]
        else:
            keys = whole_ids(cells.single(column), layout)
    if cells.problems:
        place = min(cells.problems)
        raise ValueError(f"In value {place + 1}, {cells.problems[place]}.")
    return as_keys(keys)


def _as_array(values: Any) -> pa.Array:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise TypeError(
            f"`values` must be a list of values, but is {values!r}. Put it in brackets."
        )
    if isinstance(values, list | tuple):
        # As text, since Arrow has no one type for ids on both sides of 2**63.
        values = [str(value) if _is_integer(value) else value for value in values]
    array = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
    if is_list(array.type):
        raise TypeError("`values` must have one value in each place, but has lists. Explode them.")
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _feature_keys(column: str, cells: Cells) -> NDArray[Any]:
    values = cells.single(column)
    if pa.types.is_floating(values.array.type):
        raise TypeError(
            "Without a layout, `values` must be integers or strings, but are floats, in which 7 "
            "and 7.0 differ and large ids are rounded. Convert them, as with astype('Int64')."
        )
    texts = tf.constant(values.text().to_pylist(), tf.string)
    return feature_keys(texts, column_salts([column])[0]).numpy()
