"""The inputs of a model that was trained on click logs, read by the readers' own code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tf_ps.data.examples import Lists, offsets_of
from tf_ps.data.formats.cells import Cells, is_list
from tf_ps.data.formats.numbers import NumberStyle
from tf_ps.data.formats.structured import fields
from tf_ps.data.formats.tabular import TabularFeatures
from tf_ps.data.layout import MAX_SLOT_VALUES, Column, Layout
from tf_ps.data.progress import quote
from tf_ps.serving import signatures
from tf_ps.serving.server.inputs.inputs import Inputs
from tf_ps.serving.server.query import Query, Refusal, TensorInfo, gather


class LayoutInputs(Inputs):
    def __init__(self, layout: Layout) -> None:
        if layout.ragged and not layout.tabular:  # in a slot file, any slot can be a list
            columns = [replace(c, multi_value=c.role == "slot") for c in layout.columns]
            layout = replace(layout, columns=tuple(columns))
        self._layout, self._parse = layout, TabularFeatures(layout)
        self._columns = [c for c in layout.columns if c.role in ("slot", "dense", "floats")]
        self._lengths = np.array([layout.sequences.get(n, MAX_SLOT_VALUES) for n in layout.slots])
        self.features = {column.name: _info(column, layout) for column in self._columns}
        self.unused = {column.name for column in layout.columns} - self.features.keys()
        self.specs = {
            key: plain
            for name, spec in layout.feature_spec().items()
            for key, plain in signatures.plain_specs(name, spec).items()
        }

    def tensors(self, queries: Sequence[Query]) -> dict[str, tf.Tensor]:
        cells = Cells({}, lambda: (), NumberStyle(self._layout.decimal))
        for column in self._columns:
            cells.columns[column.name] = self._array(column, queries, cells.problems)
        parts = {} if cells.problems else self._parse(cells)
        if cells.problems:
            row = min(cells.problems)
            # A reader's advice names flags of `tf-ps train`, which a client cannot give.
            problem = re.sub(r"\. [A-Z][^']* --[a-z][^']*$", "", cells.problems[row])
            raise Refusal(f"In row {row + 1}, {problem}.")
        tensors = {}
        for name, part in parts.items():
            if not isinstance(part, Lists):
                tensors[name] = part
                continue
            if name != "floats" and self._layout.sequences:
                part = part.last(self._lengths)
            tensors[f"{name}_values"] = part.values
            tensors[f"{name}_row_splits"] = offsets_of(part.counts)
        return {name: tf.constant(array, self.specs[name].dtype) for name, array in tensors.items()}

    def _array(self, column: Column, queries: Sequence[Query], problems: dict[int, str]) -> Any:
        values, repeats = gather(queries, column.name)
        if self._layout.decimal == "," and column.role != "slot":
            values = _with_commas(values)
        array = fields.column_from(column, values, problems)
        if is_list(array.type) and fields.holds_one(column):
            array = fields.only_values(column.name, array, problems)
        elif is_list(array.type):
            lone = np.array([type(value) is str for value in values])
            array = fields.split_lone(column, self._layout.separator, array, lone)
        elif array.type == pa.binary() and not fields.holds_one(column):
            # It would not be split, and nor would the text of the other requests in its batch.
            raise Refusal(f"The feature {quote(column.name)} is a list in text that is not UTF-8.")
        return array if repeats is None else array.take(np.repeat(range(len(values)), repeats))

    def for_model(self, tensors: Mapping[str, tf.Tensor]) -> Any:
        specs = self._layout.feature_spec().items()
        return {name: signatures.from_plain(name, spec, tensors) for name, spec in specs}

    def example(self) -> Query:
        # A model of one's own may take no missing numbers.
        zeros = {c.name: [0] * c.width for c in self._columns if c.role != "slot"}
        return Query(2, {}, dict.fromkeys(self.features) | zeros)


def _with_commas(value: object) -> Any:
    """Beside text, numbers become text too, and a point would then be read as grouping digits."""
    if type(value) is list:
        return [_with_commas(each) for each in value]
    return repr(value).replace(".", ",") if type(value) is float else value


def _info(column: Column, layout: Layout) -> TensorInfo:
    if column.role == "slot":
        is_text = layout.tabular or "id_weights" in layout.feature_spec()
        is_list = column.multi_value and not layout.tabular
        return TensorInfo("BYTES" if is_text else "UINT64", [-1, -1] if is_list else [-1])
    if column.role == "floats":
        return TensorInfo("FP32", [-1, -1])
    return TensorInfo("FP32", [-1] if column.width == 1 else [-1, column.width])
