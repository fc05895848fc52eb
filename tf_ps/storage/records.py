"""Rows as the packed records of cc/table/records.h, and as Arrow columns."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tf_ps import _native
from tf_ps.config.table_settings import TableSettings

Records = NDArray[np.void]
Keys = NDArray[np.uint64]

STAGE_WIDE, STAGE_FULL = 1, 2
PUBLISHED = 1  # the bit of `marks` that says that serving has the key
BLOCK_BYTES = 8 << 20

_TRAINING_ONLY = ("marks", "wide_updates", "updates", "state")


def record_type(
    settings: TableSettings, with_state: bool, with_stamps: bool = False
) -> np.dtype[np.void]:
    fields: list[tuple[Any, ...]] = [
        ("key", "<u8"),
        ("show", "<f8"),
        ("click", "<f8"),
        ("delta_score", "<f4"),
        ("slot", "<i4"),
        ("unseen_days", "<u2"),
        ("stage", "u1"),
        ("marks", "u1"),
        ("wide_updates", "<u4"),
        ("updates", "<u4"),
        ("weights", "<f4", (settings.width,)),
    ]
    if with_state and settings.state_width:
        fields.append(("state", "<f4", (settings.state_width,)))
    if with_stamps:
        fields += [("stamps", "<f8", (2,)), ("stored_weights", "<f4", (settings.width,))]
    return np.dtype(fields)


def column_names(dtype: np.dtype[np.void], with_state: bool) -> list[str]:
    return [name for name in dtype.names or () if with_state or name not in _TRAINING_ONLY]


def to_arrow(records: Records, with_state: bool) -> pa.Table:
    columns = {}
    for name in column_names(records.dtype, with_state):
        values: NDArray[Any] = np.ascontiguousarray(records[name])
        buffers = [None, pa.py_buffer(values.reshape(-1))]
        if name == "state":
            # Only tf_ps reads it, and Parquet handles a blob several times faster than a list.
            kind = pa.binary(records.dtype[name].itemsize)
            columns[name] = pa.Array.from_buffers(kind, len(values), buffers)
            continue
        # Not pa.array(), whose first call imports pandas.
        flat = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, buffers)
        is_list = values.ndim == 2
        columns[name] = (
            pa.FixedSizeListArray.from_arrays(flat, values.shape[1]) if is_list else flat
        )
    return pa.table(columns)


def from_arrow(batch: pa.RecordBatch, dtype: np.dtype[np.void]) -> Records:
    """Columns that `batch` lacks are zeros."""
    records = np.zeros(len(batch), dtype)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        target = records[name]
        values = column.flatten() if pa.types.is_fixed_size_list(column.type) else column
        size = values.type.byte_width
        data = values.buffers()[1].slice(values.offset * size, len(values) * size)
        target[...] = np.frombuffer(data, target.dtype).reshape(target.shape)
    return records


def unpack_keys(data: bytes) -> Keys:
    if len(data) % 8:
        raise ValueError(f"Keys take 8 bytes each, and {len(data)} bytes is no multiple of that.")
    return np.frombuffer(data, np.uint64)


def servers_of(keys: Keys, servers: int) -> NDArray[np.uint32]:
    routes = np.empty(len(keys), np.uint32)
    _native.route(np.ascontiguousarray(keys), servers, routes)
    return routes


def select(records: Records, wanted: NDArray[np.bool_ | np.intp]) -> Records:
    """`records[wanted]`, copying whole records where NumPy would go field by field."""
    return records.view(f"V{records.itemsize}")[wanted].view(records.dtype)


def in_key_order(blocks: Iterable[Records], dtype: np.dtype[np.void]) -> pa.Table:
    rows = np.concatenate([np.zeros(0, dtype), *blocks])
    return to_arrow(select(rows, np.argsort(rows["key"])), with_state=False)
