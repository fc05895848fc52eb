"""The checksummed frames that journals and snapshots consist of.

    "TFPS" | position, safe position, body's length, body's checksum: uint64 | checksum of all that
    body: count of parts, and each one's length: uint64 | the parts

Numbers are little-endian, and checksums are 64-bit XXH3.
"""

import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tf_ps.errors import TableError

_MAGIC = b"TFPS"
_FIELDS = struct.Struct("<4s4Q")
HEADER_BYTES = _FIELDS.size + 8
_SECTOR = 512
_PARTS_A_WRITE = 512  # the kernel takes 1024


class Damage(TableError):
    def __init__(self, path: Path, offset: int) -> None:
        super().__init__(f"{path} is damaged at byte {offset}.")
        self.path, self.offset = path, offset


@dataclass
class Frame:
    position: int
    parts: list[bytes]


def size_of(parts: Sequence[bytes]) -> int:
    return HEADER_BYTES + 8 + sum(8 + len(part) for part in parts)


def write(descriptor: int, position: int, parts: Sequence[bytes], safe: int = 0) -> int:
    """Returns the bytes written. `safe`: the frames up to this position must be whole by now."""
    body = [struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)), *parts]
    digest, size = xxhash.xxh3_64(), size_of(parts)
    for piece in body:
        digest.update(piece)
    fields = _FIELDS.pack(_MAGIC, position, safe, size - HEADER_BYTES, digest.intdigest())
    left = [memoryview(piece) for piece in (fields + _checksum(fields), *body) if piece]
    while left:
        written = os.writev(descriptor, left[:_PARTS_A_WRITE])
        while left and written >= len(left[0]):
            written -= len(left.pop(0))
        if written:
            left[0] = left[0][written:]
    return size


def read(path: Path) -> Iterator[Frame]:
    """Raises Damage at the first frame that is not whole."""
    with path.open("rb") as file:
        end = os.fstat(file.fileno()).st_size
        while (offset := file.tell()) < end:
            header = _parse(file.read(HEADER_BYTES))
            if header is None or not 8 <= header.length <= end - file.tell():
                raise Damage(path, offset)
            table = file.read(8)
            if 8 * (1 + (count := int.from_bytes(table, "little"))) > header.length:
                raise Damage(path, offset)
            table += file.read(8 * count)
            lengths = struct.unpack_from(f"<{count}Q", table, 8)
            if len(table) + sum(lengths) != header.length:
                raise Damage(path, offset)
            parts, digest = [file.read(length) for length in lengths], xxhash.xxh3_64(table)
            for part in parts:
                digest.update(part)
            if digest.intdigest() != header.checksum:
                raise Damage(path, offset)
            yield Frame(header.position, parts)


def is_torn_tail(damage: Damage, position: int) -> bool:
    """Whether the frame of `position` may never have been whole.

    A death leaves a frame short, and a power loss leaves sectors blank. And no later frame may say
    that this one was safe.
    """
    with damage.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        at = damage.offset
        first = _parse(data[at : at + HEADER_BYTES])
        if first and (end := at + HEADER_BYTES + first.length) <= len(data):
            starts = range(at - at % _SECTOR + _SECTOR, end, _SECTOR)
            if all(data[start : start + _SECTOR].strip(b"\0") for start in starts):
                return False
        if first is None and _lacks_only_its_header(data, at):
            return False
        while (at := data.find(_MAGIC, at)) >= 0:
            header = _parse(data[at : at + HEADER_BYTES])
            if header and header.safe >= position:
                return False
            at += min(HEADER_BYTES + header.length if header else 1, len(data))
    return True


def _lacks_only_its_header(data: mmap.mmap, at: int) -> bool:
    """Whether a header that was written has a body after it that ends just where the file does."""
    body = at + HEADER_BYTES
    count = int.from_bytes(data[body : body + 8], "little")
    parts = body + 8 + 8 * count
    if not count or parts > len(data) or not data[at : at - at % _SECTOR + _SECTOR].strip(b"\0"):
        return False
    return parts + sum(struct.unpack_from(f"<{count}Q", data, body + 8)) == len(data)


@dataclass
class _Header:
    position: int
    safe: int
    length: int
    checksum: int


def _parse(data: bytes) -> _Header | None:
    fields = data[: _FIELDS.size]
    if len(data) < HEADER_BYTES or data[_FIELDS.size :] != _checksum(fields):
        return None
    return _Header(*_FIELDS.unpack(fields)[1:])


def _checksum(data: bytes) -> bytes:
    return xxhash.xxh3_64_intdigest(data).to_bytes(8, "little")
