"""Turns chunks of a TFRecord file into blocks of whole, checked records."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tf_ps import _native
from tf_ps.data.examples import Array
from tf_ps.data.progress import BadLines

HEAD_BYTES = 12
MAX_RECORD_BYTES = 64 << 20
_EMPTY_RECORD = bytes(8) + b"\x29\x03\x98\x07"


class RecordBlock(NamedTuple):
    records: Array  # of bytes objects
    numbers: Array


def is_tfrecord(start: bytes) -> bool:
    """The format has no mark, but the length of its first record has a checksum."""
    return _native.find_frames(start[:HEAD_BYTES])[3] > 0 or start.startswith(_EMPTY_RECORD)


def record_blocks(chunks: Iterable[bytes], bad: BadLines) -> Iterator[RecordBlock]:
    """A damaged or cut record is reported, and left out."""
    unfinished, first, chunks = b"", 1, iter(chunks)
    while True:
        try:
            chunk = next(chunks, b"")
        except OSError as error:
            raise OSError(f"{error}. It is cut or damaged at record {first} or later.") from None
        if not chunk:
            break
        data = unfinished + chunk
        packed_spans, damaged, bytes_read, next_length = _native.find_frames(data)
        spans, unfinished = np.frombuffer(packed_spans, np.int32), data[bytes_read:]
        count = len(spans) // 2
        for index in np.frombuffer(damaged, np.int32).tolist():
            bad.report(first + index, "it is damaged: its bytes do not match their checksum")
        whole = np.delete(np.arange(count), np.frombuffer(damaged, np.int32))
        if len(whole):
            # With the spans as offsets, every second element is a record, and the others the gaps.
            buffers = [None, pa.py_buffer(packed_spans), pa.py_buffer(data)]
            records = pa.Array.from_buffers(pa.binary(), 2 * count - 1, buffers).take(2 * whole)
            yield RecordBlock(records.to_numpy(zero_copy_only=False), whole + first)
        first += count
        if next_length < 0:
            raise ValueError(
                f"{bad.file}, record {first}: its length does not match its checksum, so no later "
                "record can be found. The file is damaged, or is not a TFRecord file."
            )
        if next_length > MAX_RECORD_BYTES:
            raise ValueError(
                f"{bad.file}, record {first}: it has {next_length:,} bytes, which is more than "
                f"the limit of {MAX_RECORD_BYTES >> 20} MiB. Leave out its largest features."
            )
    if unfinished:
        bad.report(first, f"the file is cut short, {len(unfinished):,} bytes into this record")
        bad.settle(first - 1)
