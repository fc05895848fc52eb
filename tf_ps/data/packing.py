"""Examples as bytes, for another worker. Arrow's format, which unlike a pickle runs no code."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from tf_ps.data.examples import Examples, Lists
from tf_ps.storage.json_text import parse_json


def pack(examples: Examples) -> bytes:
    arrays: dict[str, Any] = {}
    for name, part in examples.parts.items():
        is_lists = isinstance(part, Lists)
        named = {"values": part.values, "counts": part.counts} if is_lists else {"": part}
        arrays |= {json.dumps([name, kind, array.shape]): array for kind, array in named.items()}
    columns = {name: pa.array(array.reshape(-1)) for name, array in arrays.items()}
    one_row = {name: pa.LargeListArray.from_arrays([0, len(c)], c) for name, c in columns.items()}
    batch, sink = pa.RecordBatch.from_pydict(one_row), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def unpack(packed: bytes) -> Examples:
    batch = pa.ipc.open_stream(packed).read_next_batch()
    arrays: dict[str, dict[str, Any]] = {}
    for title, column in zip(batch.schema.names, batch.columns, strict=True):
        name, kind, shape = parse_json(title)
        values = column.flatten().to_numpy(zero_copy_only=False)
        arrays.setdefault(name, {})[kind] = np.reshape(values, shape)
    return Examples(
        {name: each[""] if "" in each else Lists(**each) for name, each in arrays.items()}
    )
