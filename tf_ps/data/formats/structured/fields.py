"""Finds a layout's columns in records that name their own values, and may leave any out."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_ps.data.examples import Array, offsets_of
from tf_ps.data.formats.cells import Cells, Values, is_list, split_cells
from tf_ps.data.formats.names import Header, plain
from tf_ps.data.formats.numbers import NumberStyle
from tf_ps.data.formats.spellings import warn_if_listed_otherwise, warn_if_respelled
from tf_ps.data.io.python_values import column_of
from tf_ps.data.layout import Column, Layout, check_column_count, listing
from tf_ps.data.progress import BadLines, quote

_logger = logging.getLogger("tf_ps")

Row = dict[str, Any]
# Python parses this many of a file's records to learn their types, and of each later block a few.
FIRST_ROWS, LATER_ROWS = 50, 2


class Fields:
    """The `wanted` columns of one file, whose first records have the given `keys`.

    Attributes:
        keys: The file's spelling of each wanted column.
    """

    def __init__(
        self, layout: Layout, wanted: Sequence[str], keys: Collection[str], bad: BadLines
    ) -> None:
        self._layout, self._bad, self._is_first = layout, bad, True
        self._known = {plain(column.name) for column in layout.columns}
        self._warns = layout.format in ("jsonl", "tfrecord", "vw") and not layout.ignore_other_slots
        # Letter case may differ, but "ID" does not stand in for "id" where the layout has both.
        free = sorted(set(keys) - {column.name for column in layout.columns})
        header = Header(free, bad.file)
        self.keys = {
            name: free[header.position(name)] if name not in keys and name in header else name
            for name in wanted
        }
        self._unseen = {name for name, key in self.keys.items() if key not in keys}
        features = {*layout.slots, *layout.names("dense"), *layout.floats}
        lacking = [name for name in layout.labels if name in self._unseen]
        if features <= self._unseen and not self._known.issuperset(map(plain, keys)):
            lacking += layout.slots
        if lacking and keys:
            raise ValueError(
                f"{bad.file} has no column {quote(lacking[0])}. Its first {bad.unit}s have "
                f"{listing(sorted(keys))}."
            )

    def notice(self, keys: Iterable[str]) -> None:
        unknown = (key for key in keys if plain(key) not in self._known)
        if self._warns and (key := next(unknown, None)) is not None:
            self._warns = False
            _logger.warning(
                "%s has columns that the layout does not know, such as %s, and they are left out. "
                "To train on them, list all columns with --columns.",
                *(self._bad.file, quote(key)),
            )

    def from_rows(self, rows: Sequence[Row]) -> tuple[dict[str, pa.Array], dict[int, str]]:
        """The columns, and what is wrong with some of the rows."""
        columns, problems = {}, dict[int, str]()
        for name, key in self.keys.items():
            values = [row.get(key) for row in rows]
            columns[name] = column_from(self._layout.column(name), values, problems)
        return columns, problems

    def cells(
        self, columns: Mapping[str, pa.Array], numbers: Array, problems: dict[int, str]
    ) -> Cells:
        cells = Cells({}, lambda: numbers, NumberStyle(self._layout.decimal), problems=problems)
        for name, array in columns.items():
            if is_list(array.type) and holds_one(self._layout.column(name)):
                array = only_values(name, array, problems)
            if name in self._unseen and _has_values(array):
                self._unseen.remove(name)
            if self._is_first and array.type in (pa.string(), pa.binary()):
                self._check_spelling(self._layout.column(name), array)
            cells.columns[name] = array
        self._is_first = False
        return cells

    def _check_spelling(self, column: Column, array: pa.Array) -> None:
        if column.form is None and not column.multi_value:
            return
        texts = array[:FIRST_ROWS].drop_null().cast(pa.binary()).to_pylist()
        texts = [text.decode(errors="replace") for text in texts]
        if column.multi_value:
            warn_if_listed_otherwise(column, self._layout.separator, texts, self._bad.file)
        elif column.form is not None:
            warn_if_respelled(column.name, column.form, texts, self._bad.file)

    def finish(self) -> None:
        """A column that was renamed would otherwise silently be empty."""
        if self._unseen:
            _logger.warning(
                "No %s of %s has a value for %s, which the layout expects.",
                *(self._bad.unit, self._bad.file, listing(sorted(self._unseen), 8)),
            )


def sample_columns(rows: Sequence[Row], names: Sequence[str], file: str) -> dict[str, pa.Array]:
    """For detection: the values present in the columns `names`, or in all that the rows have."""
    names = names or list(dict.fromkeys(key for row in rows for key in row))
    check_column_count(len(names), file)
    values: dict[str, list[Any]] = {name: [] for name in names}
    for row in rows:
        for key in row.keys() & values.keys():
            values[key].append(row[key])
    columns = {}
    for name, present in values.items():
        column, bad = column_of(present)
        filled = sum(bool(each) if type(each) is list else each is not None for each in present)
        if 2 * len(bad) > filled:
            column = pa.nulls(len(present), pa.struct({"object": pa.null()}))
        columns[name] = column
    return columns


def column_from(column: Column, values: Sequence[object], problems: dict[int, str]) -> pa.Array:
    """Of Python values. What is wrong with a row goes into `problems`."""
    is_numeric = column.role in ("dense", "floats", "weight")
    if is_numeric and not {bool, list}.isdisjoint(map(type, values)):
        values = list(map(_truth_as_number, values))
    array, bad = column_of(values)
    for row in bad:
        name = quote(column.name)
        problems[row] = f"column {name} holds an object or a nested list, not plain values"
    return array


def split_lone(column: Column, separator: str, lists: pa.Array, lone: Array) -> pa.Array:
    """The one value of each of the rows that are `lone` may be a list in text, such as a|b."""
    values = lists.flatten()
    if not column.multi_value or values.type not in (pa.string(), pa.binary()):
        return lists
    separator = column.separator or separator
    owners = np.repeat(np.arange(len(lists)), _lengths(lists))
    marked = values.is_valid() if column.brackets else pc.match_substring(values, separator)
    split = lone[owners] & marked.fill_null(False).to_numpy(zero_copy_only=False)
    if not split.any():
        return lists
    whole = pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32), values)
    parts = pc.if_else(split, split_cells(values, separator, column.brackets), whole)
    counts = np.bincount(owners, _lengths(parts), len(lists)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets_of(counts).astype(np.int32), parts.flatten())


def _truth_as_number(value: object) -> Any:
    if type(value) is list:
        return [int(each) if type(each) is bool else each for each in value]
    return int(value) if type(value) is bool else value


def holds_one(column: Column) -> bool:
    is_list_column = column.multi_value or column.width > 1 or column.role == "floats"
    return not is_list_column and column.role != "ignored"


def _has_values(array: pa.Array) -> bool:
    values = array.flatten() if is_list(array.type) else array
    return bool(pc.max(pc.binary_length(Values("", values, {}).text())).as_py())


def _lengths(lists: pa.Array) -> Array:
    return np.diff(lists.offsets.to_numpy())


def only_values(name: str, lists: pa.Array, problems: dict[int, str]) -> pa.Array:
    offsets = lists.offsets.to_numpy()
    counts = np.diff(offsets)
    if (counts == 1).all():
        return lists.flatten()
    for row in np.flatnonzero(counts > 1).tolist():
        problems.setdefault(
            row,
            f"column {quote(name)} has {counts[row]} values, but must have one. "
            "If it holds lists, name it with --multi-value",
        )
    return lists.values.take(pa.array(offsets[:-1], mask=counts != 1))
