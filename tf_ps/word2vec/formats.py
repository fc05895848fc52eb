"""word2vec's two formats.

Both begin with the line `count dim`. Then come each word, a space and its vector: as decimal
numbers with spaces between, or as little-endian float32. A line feed ends it, which some writers of
the binary format leave out.
"""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

logger = logging.getLogger("tf_ps")

Matrix = NDArray[np.float32]

_VALUES_AT_ONCE = 1 << 20
_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?(\d{1,12})[ \t]+(\d{1,9})[ \t]*\r?\n")
WORD = re.compile(rb"[^ \t\r\n]+")  # word2vec.c keeps every other byte in its words
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")


def write(file: Any, words: Sequence[str], vectors: Matrix, binary: bool) -> None:
    count, dim = vectors.shape
    file.write(f"{count} {dim}\n".encode())
    step = max(1, _VALUES_AT_ONCE // dim)
    for begin in range(0, count, step):
        block = vectors[begin : begin + step]
        rows = [row.tobytes() for row in block.astype("<f4")] if binary else _decimals(block)
        pairs = zip(words[begin : begin + step], rows, strict=True)
        file.write(b"".join(b"%s %s\n" % (word.encode(), row) for word, row in pairs))


def _decimals(block: Matrix) -> list[bytes]:
    """With the fewest digits that read back as the same float."""
    numbers = pa.array(block.ravel()).cast(pa.string())
    rows = pa.ListArray.from_arrays(np.arange(0, block.size + 1, block.shape[1]), numbers)
    return pc.binary_join(rows, " ").cast(pa.binary()).to_pylist()


def parse(data: bytes, file: str = "The file") -> tuple[list[str], Matrix]:
    header = _HEADER.match(data)
    if header is None or int(header[2]) == 0:
        raise ValueError("it does not begin with the number of words and their width")
    count, dim, start = int(header[1]), int(header[2]), header.end()
    if 2 * count * dim > len(data):
        raise ValueError(f"it is too short for the {count:,} words that it announces")
    vectors = np.empty((count, dim), np.float32)
    read = _read_text if _is_text(data[start : start + 4096 + 32 * dim], dim) else _read_binary
    words = read(data, start, vectors)
    if len(words) != count:
        raise ValueError(f"it announces {count:,} words, but ends after {len(words):,}")
    return decode_words(words, file), vectors


def decode_words(words: Sequence[bytes], file: str) -> list[str]:
    """word2vec.c cuts a long word at a number of bytes, which may be within a character.

    Escapes keep such a word apart from all others, which dropping or replacing its bytes would not.
    """
    decoded = [word.decode(errors="backslashreplace") for word in words]
    escaped = [text for text, word in zip(decoded, words, strict=True) if text.encode() != word]
    if 2 * len(escaped) > len(words):
        raise ValueError(f"its text is not UTF-8, as in '{escaped[0][:200]}'")
    if escaped:
        logger.warning(
            "%s: %d of its words are cut within a character or are not UTF-8. They keep their "
            "odd bytes as escapes, as in '%s'.",
            *(file, len(escaped), escaped[0]),
        )
    return decoded


def _is_text(start: bytes, dim: int) -> bool:
    """Damaged text counts too, so that its message names the line."""
    first = re.sub(rb"\A[ \t\r\n]*[^ \t\r\n]+[ \t]", b"", start)
    numbers = first.partition(b"\n")[0]
    outside_words = re.sub(rb"(?m)^[^ \t\n]+(?=[ \t][-\d]|\Z)", b"", start)
    if not re.fullmatch(rb"[ -~\t\r]+", numbers) or _CONTROL_BYTE.search(outside_words):
        return False
    return len(numbers.split()) == dim or first[: 4 * dim].isascii()


def _read_text(data: bytes, start: int, vectors: Matrix) -> list[bytes]:
    words: list[bytes] = []
    count, dim = vectors.shape
    line = 1
    while start < len(data):
        end = data.find(b"\n", start) % (len(data) + 1)
        fields, start, line = WORD.findall(data, start, end), end + 1, line + 1
        if not fields:
            continue
        if len(words) == count:
            raise ValueError(f"line {line:,} is beyond the {count:,} words that it announces")
        if len(fields) != 1 + dim:
            raise ValueError(f"line {line:,} has {len(fields) - 1} numbers, not {dim}")
        try:
            vectors[len(words)] = [*map(float, fields[1:])]
        except ValueError as error:
            raise ValueError(f"line {line:,}: {error}") from None
        words.append(fields[0])
    return words


def _read_binary(data: bytes, start: int, vectors: Matrix) -> list[bytes]:
    words: list[bytes] = []
    for vector in vectors:
        space = data.find(b" ", start)
        if space < 0 or space + 1 + vector.nbytes > len(data):
            return words
        words.append(data[start:space].lstrip(b"\n"))
        vector[:] = np.frombuffer(data, "<f4", len(vector), space + 1)
        start = space + 1 + vector.nbytes
    if data[start:].strip():
        raise ValueError(f"it goes on after the {len(words):,} words that it announces")
    return words
