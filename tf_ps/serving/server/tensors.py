"""The tensors of the Open Inference protocol, which HTTP and gRPC share."""

import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.data.layout import listing
from tf_ps.data.progress import quote
from tf_ps.serving.server.query import Answer, Limits, Query, Refusal, TensorInfo

CONTEXT = "context."  # before the name of a tensor that all rows share
_MAX_RANK = 8
_NUMBERS = {"INT": "int", "UINT": "uint", "FP": "float"}
DTYPES = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{
        f"{prefix}{bits}": np.dtype(f"{kind}{bits}")
        for prefix, kind in _NUMBERS.items()
        for bits in (8, 16, 32, 64)
        if (prefix, bits) != ("FP", 8)
    },
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_IN_JSON: dict[str, set[type]] = {
    "b": {bool},
    "O": {str},
    "i": {int},
    "u": {int},
    "f": {int, float},
}


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    values: list[Any]  # row-major


def datatype_of(dtype: Any) -> str:
    return _DATATYPES[np.dtype(dtype)]


def info_of(spec: tf.TypeSpec) -> TensorInfo:
    if np.dtype(spec.dtype.as_numpy_dtype) not in _DATATYPES or not spec.shape.rank:
        raise ValueError(f"The model has an input or output that cannot be served: {spec}.")
    sizes = [-1 if size is None else size for size in spec.shape[1:]]
    return TensorInfo(datatype_of(spec.dtype.as_numpy_dtype), [-1, *sizes])


def dtype_of(name: str, datatype: str) -> np.dtype[Any]:
    if datatype not in DTYPES:
        raise Refusal(
            f"The input {quote(name)} has the datatype {quote(datatype)}. Use one of "
            f"{listing(list(DTYPES))}."
        )
    return DTYPES[datatype]


def from_json(name: str, datatype: str, values: list[Any]) -> list[Any]:
    """Null is a missing value, and an integer may come as a string."""
    kind = dtype_of(name, datatype).kind
    allowed = _IN_JSON[kind] | {type(None)}
    if not allowed.issuperset(map(type, values)):
        for value in values:
            is_id = kind in "iu" and type(value) is str and re.fullmatch(r"-?[0-9]{1,20}", value)
            if type(value) not in allowed and not is_id:
                raise Refusal(f"The input {quote(name)} is {datatype}, but has {value!r:.40}.")
    return values


def from_bytes(name: str, datatype: str, data: bytes) -> list[Any]:
    dtype = dtype_of(name, datatype)
    cut_short = f"The {len(data):,} bytes of the input {quote(name)} end within a {datatype} value."
    if datatype != "BYTES":
        if len(data) % dtype.itemsize:
            raise Refusal(cut_short)
        return np.frombuffer(data, dtype).tolist()
    values, end = [], 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise Refusal(cut_short)
        values.append(as_text(data[start:end]))
    return values


def as_text(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def to_bytes(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(value)) + value for value in array.ravel())


def query_of(
    tensors: Iterable[Tensor], features: Mapping[str, TensorInfo], limits: Limits
) -> Query:
    columns, context = dict[str, list[Any]](), dict[str, Any]()
    for tensor in tensors:
        name, is_shared = tensor.name, False
        if name.startswith(CONTEXT) and name not in features:
            name, is_shared = name.removeprefix(CONTEXT), True
        if name in (context if is_shared else columns):
            raise Refusal(f"The input {quote(tensor.name)} is given twice.")
        wanted = features[name].datatype if name in features else "FP"
        if tensor.datatype in ("FP16", "FP32") and not wanted.startswith("FP"):
            raise Refusal(
                f"The input {quote(name)} is {tensor.datatype}, which rounds large ids. Send it as "
                f"{wanted}."
            )
        rows = _rows_of(tensor, limits)
        if not is_shared:
            columns[name] = rows
        elif len(rows) == 1:
            context[name] = rows[0]
        else:
            raise Refusal(f"The input {quote(tensor.name)} has {len(rows)} rows, and must have 1.")
    return Query(count_rows(columns), columns, context)


def count_rows(columns: Mapping[str, Sequence[Any]]) -> int:
    sizes = {len(values): name for name, values in columns.items()}
    if len(sizes) > 1:
        (few, one), (many, other) = min(sizes.items()), max(sizes.items())
        raise Refusal(
            f"The input {quote(one)} has {few} rows, but {quote(other)} has {many}. What all rows "
            "share belongs in the context."
        )
    if not sizes:
        raise Refusal("The request has no rows.")
    return min(sizes)


def _rows_of(tensor: Tensor, limits: Limits) -> list[Any]:
    name, _, shape, values = tensor
    if not 1 <= len(shape) <= _MAX_RANK or min(shape) < 0 or math.prod(shape) != len(values):
        raise Refusal(
            f"The input {quote(name)} has {len(values):,} values, which do not fill its shape "
            f"{list(shape)!r:.100}. The first axis runs over the rows."
        )
    limits.check_rows(shape[0])
    if not values:
        return [[] for _ in range(shape[0])]
    # One value for each row may be a list in text, which is split. The values of a list are not.
    for size in reversed(shape[1:]) if len(shape) > 2 or len(values) > shape[0] else ():
        values = [values[start : start + size] for start in range(0, len(values), size)]
    return values


def chosen(answer: Answer, names: Sequence[str]) -> Mapping[str, NDArray[Any]]:
    """Without `names`, all outputs."""
    if unknown := set(names) - answer.outputs.keys():
        raise Refusal(
            f"The output {quote(min(unknown))} is unknown. The model gives "
            f"{listing(list(answer.outputs))}."
        )
    return {name: answer.outputs[name] for name in names} if names else answer.outputs
