"""Any column as text, to carry it through beside the features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_ps.data.examples import Array, Lists, offsets_of
from tf_ps.data.formats.cells import Cells, is_list
from tf_ps.data.layout import Layout


def as_text(layout: Layout, name: str, cells: Cells, features: Mapping[str, Any]) -> Array:
    """Bytes for each row. A list's values are joined by the layout's separator."""
    if name not in cells.columns:
        return _written_again(layout, name, features)
    values = cells.single(name)
    if not is_list(values.array.type):
        return values.text().to_numpy(zero_copy_only=False)
    values = cells.several(layout.column(name), layout.separator)
    assert values.counts is not None
    lists = pa.LargeListArray.from_arrays(offsets_of(values.counts), values.text())
    return pc.binary_join(lists, layout.separator.encode()).to_numpy(zero_copy_only=False)


def _written_again(layout: Layout, name: str, features: Mapping[str, Any]) -> Array:
    """A slot file's parser keeps no text of its features."""
    column = layout.column(name)
    if column.role == "dense":
        first = layout.dense.index(name if column.width == 1 else f"{name}[0]")
        rows = [row[~np.isnan(row)] for row in features["dense"][:, first : first + column.width]]
    elif column.role == "floats":
        rows = features["floats"].of_slot(layout.floats.index(name))
    else:
        ids = features["ids"]
        if not isinstance(ids, Lists):
            ids = Lists(ids[ids != 0], (ids != 0).astype(np.int32))
        rows = [row.view(np.uint64) for row in ids.of_slot(layout.slots.index(name))]
    return np.array([layout.separator.join(map(str, row)).encode() for row in rows], object)
