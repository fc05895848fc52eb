"""A block of a table, and the conversions of its columns. A bad cell is noted under its row."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_ps.data import bracketed_lists
from tf_ps.data.examples import Array, offsets_of
from tf_ps.data.formats.numbers import NumberStyle
from tf_ps.data.layout import MAX_SLOT_VALUES, Column
from tf_ps.data.progress import quote

ROUNDED = (
    "a long id that was rounded when a spreadsheet or data frame took it for a number. Export "
    "the column as text, or name it with --numeric or --ignore"
)


@dataclass
class Values:
    """The values of a column, of which each row has one, or `counts[row]`."""

    name: str
    array: pa.Array
    problems: dict[int, str]
    counts: Array | None = None

    def refuse(self, indices: Array | Sequence[int], problem: Callable[[int], str]) -> None:
        rows = indices
        if self.counts is not None and len(indices):
            rows = np.searchsorted(offsets_of(self.counts), indices, side="right") - 1
        for index, row in zip(indices, rows, strict=True):
            self.problems.setdefault(int(row), f"column {quote(self.name)} {problem(int(index))}")

    def text(self) -> pa.Array:
        """Binary without nulls, and the same for 7, 7.0 and "7"."""
        array = self.array
        if pa.types.is_floating(array.type):
            array = self._floats_as_text()
        elif pa.types.is_decimal(array.type) or pa.types.is_temporal(array.type):
            array = pc.replace_substring_regex(array.cast(pa.string()), r"\.0+(Z?)$", r"\1")
        elif pa.types.is_integer(array.type) or pa.types.is_boolean(array.type):
            array = array.cast(pa.string())
        array = array.view(pa.binary()) if array.type == pa.string() else array.cast(pa.binary())
        return array.fill_null(b"") if array.null_count else array

    def parsed(self, parse: Callable[[str], float]) -> Array:
        """Calls `parse` once for each distinct text."""
        encoded = self.text().dictionary_encode()
        results = np.zeros(len(encoded.dictionary))
        failures = {}
        for i, text in enumerate(encoded.dictionary.to_pylist()):
            try:
                results[i] = parse(text.decode(errors="replace"))
            except ValueError as error:
                failures[i] = str(error)
        codes = encoded.indices.to_numpy()
        if failures:
            bad = np.flatnonzero(np.isin(codes, list(failures)))
            self.refuse(bad, lambda index: failures[codes[index]])
        with np.errstate(over="ignore"):
            return results.astype(np.float32)[codes]

    def numbers(self, style: NumberStyle) -> Array:
        """float32, with NaN where a value is missing."""
        kind = self.array.type
        if pa.types.is_integer(kind):  # NumPy's cast is much quicker to start than Arrow's
            return self.array.to_numpy(zero_copy_only=False).astype(np.float32)
        if pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            array = self.array if kind == pa.float32() else self.array.cast(pa.float32(), False)
            numbers = array.to_numpy(zero_copy_only=False)
        else:
            numbers = self._numbers_from_text(style)
        if (infinite := np.isinf(numbers)).any():
            self.refuse(np.flatnonzero(infinite), lambda _: "is infinite, or too large for float32")
        return numbers

    def _numbers_from_text(self, style: NumberStyle) -> Array:
        if style.has_points:
            with contextlib.suppress(pa.ArrowInvalid):
                return self.text().cast(pa.float32()).to_numpy()
        return self.parsed(style.parse)

    def _floats_as_text(self) -> pa.Array:
        numbers = self.array.to_numpy(zero_copy_only=False)
        rounded = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        self.refuse(np.flatnonzero(rounded), lambda i: f"has {numbers[i]}, {ROUNDED}")
        whole = (numbers == np.trunc(numbers)) & ~rounded
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
        others = pa.array(numbers, from_pandas=True).cast(pa.string())
        return pc.if_else(pa.array(whole), integers, others)


@dataclass
class Cells:
    """Some rows of a table, by column.

    `lines` gives their numbers, and may be slow. A native parser has made the `features` already,
    and leaves only the other columns.
    """

    columns: dict[str, pa.Array]
    lines: Callable[[], Sequence[int] | Array]
    style: NumberStyle = field(default_factory=NumberStyle)
    features: dict[str, Any] | None = None
    problems: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter((self.features or self.columns).values())))

    def single(self, name: str) -> Values:
        return Values(name, _decoded(self.columns[name]), self.problems)

    def several(self, column: Column, separator: str) -> Values:
        """`separator` is the layout's."""
        values = self.single(column.name)
        if is_list(values.array.type):
            lists = values.array
        elif pa.types.is_string(values.array.type) or pa.types.is_large_string(values.array.type):
            lists = split_cells(values.array, column.separator or separator, column.brackets)
        else:
            values.counts = values.array.is_valid().cast(pa.int32()).to_numpy()
            values.array = values.array.drop_null()
            return values
        counts = pc.list_value_length(lists).fill_null(0).to_numpy()
        values.refuse(
            np.flatnonzero(counts > MAX_SLOT_VALUES),
            lambda _: f"has more values than the limit of {MAX_SLOT_VALUES:,}",
        )
        return Values(column.name, _decoded(lists.flatten()), self.problems, counts)


def split_cells(cells: pa.Array, separator: str, brackets: bool) -> pa.Array:
    """A list for each cell, or null for a blank one."""
    if brackets:
        for pattern, replacement in bracketed_lists.rewrites(separator):
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        separator = bracketed_lists.BETWEEN
    blank = pc.equal(cells if cells.type == pa.binary() else pc.utf8_trim_whitespace(cells), "")
    return pc.split_pattern(pc.if_else(blank, None, cells), separator)


def columns_at(text: Array, spans: Array, names: Sequence[str]) -> dict[str, pa.Array]:
    """Cuts columns out of `text`; `spans` has a begin and an end for each row and name."""
    columns = {}
    for i, name in enumerate(names):
        offsets = spans.reshape(-1, len(names), 2)[:, i].ravel()
        # With the spans as offsets, every second element is a value, and the others the gaps.
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
        with_gaps = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
        columns[name] = with_gaps.take(np.arange(0, len(with_gaps), 2))
    return columns


def is_list(kind: pa.DataType) -> bool:
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def _decoded(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return array.cast(pa.string()) if array.type == pa.string_view() else array
