"""Makes an Arrow column of Python values, whose types may differ from row to row."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

_PLAIN: dict[type, list[pa.DataType]] = {
    str: [pa.string()],
    bytes: [pa.binary()],
    bool: [pa.bool_()],
    int: [pa.int64(), pa.uint64()],
    float: [pa.float64()],
    np.float32: [pa.float32()],
}
EXACT_IN_FLOAT = 2**53


def column_of(values: Sequence[object]) -> tuple[pa.Array, list[int]]:
    """Also the rows that hold neither a plain value nor a list of such, and that are left null.

    Beside lists, a plain value becomes a list of one. Values of several types become text.
    """
    if list not in set(map(type, values)):
        return _plain_column(values)
    lists = [each if type(each) is list else [] if each is None else [each] for each in values]
    flat, bad = _plain_column([value for each in lists for value in each])
    offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
    rows = np.searchsorted(offsets, bad, side="right") - 1
    return pa.ListArray.from_arrays(offsets, flat), rows.tolist()


def _plain_column(values: Sequence[object]) -> tuple[pa.Array, list[int]]:
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.nulls(len(values)), []
    if kinds == {int, float} and all(abs(v) < EXACT_IN_FLOAT for v in values if type(v) is int):
        kinds = {float}
    for kind in _PLAIN.get(next(iter(kinds)), ()) if len(kinds) == 1 else ():
        try:
            return pa.array(values, kind), []
        except (OverflowError, UnicodeError, pa.ArrowInvalid):
            continue
    texts = [_text(value) for value in values]
    bad = [row for row, text in enumerate(texts) if text is None and values[row] is not None]
    column = pa.array(texts, pa.binary())
    return column if bytes in kinds else column.view(pa.string()), bad


def _text(value: object) -> bytes | None:
    """As a column of the value's own type would spell it."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace")  # JSON can hold half a character
    if isinstance(value, bytes):
        return value
    if isinstance(value, int):
        return str(value).lower().encode()
    if not isinstance(value, float | np.float32):
        return None
    if np.isnan(value):
        return b""
    if abs(float(value)) >= EXACT_IN_FLOAT:
        return f"{value:.17e}".encode()  # in this form it is a number, but is refused as an id
    return (str(int(value)) if value % 1 == 0 else pa.scalar(value).cast("string").as_py()).encode()
