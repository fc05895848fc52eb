"""The checksummed frames that journals and snapshots consist of.

    "TFP2" | position, safe position, body's length, body's checksum: uint64 | checksum of all that
    body: count of parts, and each one's length: uint64 | the parts

Numbers are little-endian, and checksums are CRC-32C. cc/server/wal/log_file.cc writes them. Frames
of version 1 begin with "TFPS", and their checksums are 64-bit XXH3.
"""

import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import xxhash

from tf_ps import _native
from tf_ps.errors import TableError

_MAGIC, _MAGIC_OF_VERSION_1 = b"TFP", b"TFPS"
_FIELDS = struct.Struct("<4s4Q")
HEADER_BYTES = _FIELDS.size + 8
_SECTOR = 512


class Damage(TableError):
    def __init__(self, path: Path, offset: int) -> None:
        super().__init__(f"{path} is damaged at byte {offset}.")
        self.path, self.offset = path, offset


@dataclass
class Frame:
    position: int
    parts: list[bytes]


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
            parts = [file.read(length) for length in lengths]
            if _checksum(header.magic, [table, *parts]) != header.checksum:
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
    magic: bytes
    position: int
    safe: int
    length: int
    checksum: int


def _parse(data: bytes) -> _Header | None:
    fields, checksum = data[: _FIELDS.size], int.from_bytes(data[_FIELDS.size :], "little")
    if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
        return None
    header = _Header(*_FIELDS.unpack(fields))
    return header if checksum == _checksum(header.magic, [fields]) else None


def _checksum(magic: bytes, parts: Sequence[bytes]) -> int:
    if magic != _MAGIC_OF_VERSION_1:
        return reduce(lambda earlier, part: _native.crc32c(part, earlier), parts, 0)
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest()
