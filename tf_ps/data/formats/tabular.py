"""Turns the cells of a table into features."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tf_ps.data.examples import Array, Lists, offsets_of
from tf_ps.data.formats.cells import ROUNDED, Cells, Values
from tf_ps.data.formats.native_parsers import as_array, parse_cells
from tf_ps.data.layout import Column, Layout
from tf_ps.data.progress import quote
from tf_ps.data.raw_inputs import WEIGHTED_FORMATS, WEIGHTED_VALUE
from tf_ps.ops.stock.feature_keys import PADDING_KEY, column_salts

_LIBSVM_ZERO_KEY = 2**63  # kLibsvmZeroKey of cc/parsers/slot_parser.h


class TabularFeatures:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        with tf.device("CPU"):
            self._salts = column_salts(layout.key_spaces)

    def __call__(self, cells: Cells) -> dict[str, Any]:
        features = self._ids(cells)
        if self._layout.dense:
            dense = [self._dense(cells, column) for column in self._columns("dense")]
            features["dense"] = np.ascontiguousarray(np.concatenate(dense).T)
        if self._layout.floats:
            floats = [cells.several(c, self._layout.separator) for c in self._columns("floats")]
            values = np.concatenate([each.numbers(cells.style) for each in floats])
            features["floats"] = _by_example(values, floats, len(cells), slice(None))
        return features

    def _columns(self, role: str) -> list[Column]:
        return [column for column in self._layout.columns if column.role == role]

    def _ids(self, cells: Cells) -> dict[str, Any]:
        slots = [
            cells.several(c, self._layout.separator) if c.multi_value else cells.single(c.name)
            for c in self._columns("slot")
        ]
        flat = {}
        if self._layout.format in WEIGHTED_FORMATS:
            flat["id_weights"] = np.concatenate([_take_weights(slot) for slot in slots])
        flat["ids"] = keys = self._keys(slots)
        if not self._layout.ragged:
            return {"ids": np.ascontiguousarray(keys.reshape(len(slots), -1).T)}
        present = keys != PADDING_KEY
        return {name: _by_example(each, slots, len(cells), present) for name, each in flat.items()}

    def _keys(self, slots: Sequence[Values]) -> Array:
        if not self._layout.tabular:
            return np.concatenate([whole_ids(slot, self._layout) for slot in slots])
        texts = [slot.text() for slot in slots]
        sizes = np.array([len(text) for text in texts], np.int32)
        joined = pa.concat_arrays(texts)
        _, offsets, data = joined.buffers()
        with tf.device("CPU"):
            keys, rounded = parse_cells(
                np.frombuffer(data, np.uint8),
                np.frombuffer(offsets, np.int32, len(joined) + 1),
                sizes,
                self._salts,
            )
        if rounded.shape[0]:
            rounded = rounded.numpy()
            for slot, text, start in zip(slots, texts, offsets_of(sizes), strict=False):
                indices = rounded[(start <= rounded) & (rounded < start + len(text))] - start
                _refuse_rounded(slot, text, indices)
        return as_array(keys)

    def _dense(self, cells: Cells, column: Column) -> Array:
        """[width, rows]."""
        if column.width == 1 and not column.multi_value:
            return cells.single(column.name).numbers(cells.style)[None]
        values = cells.several(column, self._layout.separator)
        counts, numbers = _counts(values, len(cells)), values.numbers(cells.style)
        whole = counts == column.width
        cells.single(column.name).refuse(
            np.flatnonzero(~whole & (counts > 0)),
            lambda row: f"has {counts[row]} values, but must have {column.width}",
        )
        dense = np.full((len(cells), column.width), np.nan, np.float32)
        dense[whole] = numbers[np.repeat(whole, counts)].reshape(-1, column.width)
        return dense.T


def whole_ids(slot: Values, layout: Layout) -> Array:
    """The keys of a slot file's ids, which are the ids themselves."""
    # The formats of weighted ids may count from 0, which elsewhere is padding.
    zero = _LIBSVM_ZERO_KEY if layout.format in WEIGHTED_FORMATS else PADDING_KEY
    if pa.types.is_integer(slot.array.type) and zero == PADDING_KEY:
        return slot.array.fill_null(0).to_numpy().astype(np.int64)
    texts = slot.text().to_pylist()
    ids = np.zeros(len(texts), np.uint64)
    bad = []
    for i, text in enumerate(texts):
        if re.fullmatch(rb"-?[0-9]{1,20}", text) and -(2**63) <= int(text) < 2**64:
            ids[i] = int(text) % 2**64 or zero
        elif text:
            bad.append(i)

    def problem(i: int) -> str:
        shown = quote(texts[i].decode(errors="replace"))
        if texts[i].removeprefix(b"-").isdigit():
            return f"has the id {shown}, which does not fit in 64 bits"
        return f"has ids that are whole numbers, but one is {shown}"

    slot.refuse(bad, problem)
    return ids.view(np.int64)


def _take_weights(slot: Values) -> Array:
    """Leaves the slot with the values' names."""
    texts = slot.text()
    weights = np.ones(len(texts), np.float32)
    if pc.any(pc.match_substring(texts, ":")).as_py():
        is_weighted = pc.match_substring_regex(texts, WEIGHTED_VALUE)
        numbers = pc.replace_substring_regex(texts.filter(is_weighted), WEIGHTED_VALUE, r"\2")
        weights[np.flatnonzero(is_weighted)] = numbers.cast(pa.float32()).to_numpy()
        slot.refuse(np.flatnonzero(np.isinf(weights)), lambda _: "has an infinite weight")
        texts = pc.replace_substring_regex(texts, WEIGHTED_VALUE, r"\1")
    slot.array = texts
    return weights


def _refuse_rounded(slot: Values, text: pa.Array, indices: Array) -> None:
    slot.refuse(indices, lambda i: f"has {quote(text[i].as_py().decode())}, {ROUNDED}")


def _counts(values: Values, rows: int) -> Array:
    return np.ones(rows, np.int32) if values.counts is None else values.counts


def _by_example(values: Array, columns: Sequence[Values], rows: int, keep: Array | slice) -> Lists:
    """Reorders `values`, which come one column after the other."""
    cells = np.arange(rows * len(columns)).reshape(rows, -1)
    owners = np.repeat(cells.T, np.concatenate([_counts(each, rows) for each in columns]))[keep]
    counts = np.bincount(owners, minlength=cells.size).astype(np.int32).reshape(cells.shape)
    return Lists(values[keep][np.argsort(owners, kind="stable")], counts)
