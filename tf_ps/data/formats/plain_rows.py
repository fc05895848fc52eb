"""A native short cut for blocks of CSV or TSV without quotes or faults, such as Criteo's.

It gives what `Records` and `TabularFeatures` would, in less than half their time.
"""

from collections.abc import Collection

import numpy as np
import tensorflow as tf

from tf_ps.data.formats.cells import Cells, columns_at
from tf_ps.data.formats.native_parsers import as_array, parse_plain_rows
from tf_ps.data.formats.numbers import NumberStyle
from tf_ps.data.io.text_blocks import Block
from tf_ps.data.layout import Layout
from tf_ps.ops.stock.feature_keys import column_salts


class PlainRows:
    def __init__(
        self,
        layout: Layout,
        positions: dict[str, int],
        text: Collection[str],
        delimiter: str,
        width: int,
        style: NumberStyle,
        header_line: bytes | None,
    ) -> None:
        self._layout, self._style = layout, style
        self._suits_layout = not layout.ragged and all(
            c.width == 1 and not c.multi_value and c.role != "floats" for c in layout.columns
        )
        self._unusual = [b'"'] * layout.quotes + ([header_line] if header_line else [])
        numbers = layout.names("dense")
        parsed = {*layout.slots, *numbers}.difference(text)
        self._texts = [name for name in positions if name not in parsed]
        self._attributes = (delimiter, width, style.has_points)
        with tf.device("CPU"):
            groups = (layout.slots, numbers, self._texts)
            self._columns = [tf.constant([positions[n] for n in each], tf.int32) for each in groups]
            self._salts = column_salts(layout.key_spaces)

    def __call__(self, block: Block) -> Cells | None:
        if not self._suits_layout or any(each in block.text for each in self._unusual):
            return None
        text = np.frombuffer(block.text, np.uint8)
        with tf.device("CPU"):
            keys, dense, spans = parse_plain_rows(
                text, self._columns, self._salts, *self._attributes
            )
        rows = keys.shape[0] // len(self._layout.slots)
        if rows == 0:
            return None
        features = {"ids": as_array(keys).reshape(rows, -1)}
        if self._layout.dense:
            features["dense"] = as_array(dense).reshape(rows, -1)
        columns = columns_at(text, as_array(spans), self._texts)
        lines = range(block.first_line, block.first_line + rows)
        return Cells(columns, lambda: lines, self._style, features)
