"""Turns chunks of a TFRecord file into blocks of whole, checked records."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tf_ps import _native
from tf_ps.data.examples import Array
from tf_ps.data.progress import BadLines

HEAD_BYTES = 12
MAX_RECORD_BYTES = 64 << 20
# Records are long, and Python's work for a block grows with its columns.
_CHUNKS_IN_BLOCK = 4
_EMPTY_RECORD = bytes(8) + b"\x29\x03\x98\x07"


class RecordBlock(NamedTuple):
    data: bytes
    spans: Array  # [record, begin and end in the data]
    numbers: Array

    def records(self, most: int | None = None) -> list[bytes]:
        return [self.data[begin:end] for begin, end in self.spans[:most].tolist()]


def is_tfrecord(start: bytes) -> bool:
    """The format has no mark, but the length of its first record has a checksum."""
    return _native.find_frames(start[:HEAD_BYTES])[3] > 0 or start.startswith(_EMPTY_RECORD)


def record_blocks(chunks: Iterable[bytes], bad: BadLines) -> Iterator[RecordBlock]:
    """A damaged or cut record is reported, and left out."""
    unfinished, first, chunks = b"", 1, iter(chunks)
    while True:
        try:
            data = b"".join([unfinished, *itertools.islice(chunks, _CHUNKS_IN_BLOCK)])
        except OSError as error:
            raise OSError(f"{error}. It is cut or damaged at record {first} or later.") from None
        if len(data) == len(unfinished):
            break
        packed_spans, damaged, bytes_read, next_length = _native.find_frames(data)
        spans, unfinished = np.frombuffer(packed_spans, np.int32).reshape(-1, 2), data[bytes_read:]
        count = len(spans)
        for index in np.frombuffer(damaged, np.int32).tolist():
            bad.report(first + index, "it is damaged: its bytes do not match their checksum")
        whole = np.delete(np.arange(count), np.frombuffer(damaged, np.int32))
        if len(whole):
            yield RecordBlock(data, spans[whole], whole + first)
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
