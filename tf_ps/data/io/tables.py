"""Takes tables in memory beside files. pandas is never imported: only its users bring one."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from pyarrow import fs

from tf_ps.data.io.files import Path, Source, list_files
from tf_ps.data.io.python_values import column_of


class ArrowStream(Protocol):
    """Such as an Arrow table or record batch, or a DataFrame of pandas or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Data = Path | ArrowStream | Iterable[Path] | Iterable[ArrowStream]


def list_sources(data: Data, options: Mapping[str, Any] | None) -> list[Source]:
    if isinstance(data, Mapping):
        raise ValueError("A dict is neither a list of files nor a table. Use pyarrow.table(...).")
    given: Any = [data] if _is_table(data) or isinstance(data, str | os.PathLike) else data
    items = list(given)
    if not any(map(_is_table, items)):
        return list_files(items, options)
    if not all(map(_is_table, items)):
        raise ValueError("Give either files or tables in memory, not both.")
    names = ["The table"] if len(items) == 1 else [f"Table {i + 1}" for i in range(len(items))]
    return [
        Source(name, fs.LocalFileSystem(), name, table.nbytes, table=table)
        for name, table in zip(names, map(_as_arrow, items), strict=True)
    ]


def _is_frame(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def _is_table(data: object) -> bool:
    return _is_frame(data) or (hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"))


def _as_arrow(data: Any) -> pa.Table:
    if not _is_frame(data):
        return pa.table(data)
    # An index with a name is a column that was set aside, such as the user's id.
    index = [name for name in data.index.names if name is not None and name not in data.columns]
    frame = data.reset_index(index) if index else data
    columns = [_column(series) for _, series in frame.items()]
    return pa.table(columns, names=[str(name) for name in frame.columns])


def _column(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        values = zip(series.tolist(), series.isna().tolist(), strict=True)
        column, bad = column_of([None if missing else _plain(each) for each, missing in values])
    # A column of other objects is treated like a nested one, which cannot be a feature.
    return pa.nulls(len(series), pa.struct({"object": pa.null()})) if bad else column


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(each) for each in value]
    return value.item() if isinstance(value, np.generic) else value
