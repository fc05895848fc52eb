"""The text of a corpus, in pieces that end between two words."""

import codecs
from collections.abc import Iterator

from tf_ps.data.io.byte_stream import open_chunks
from tf_ps.data.io.files import Source
from tf_ps.data.progress import Progress

MAX_WORD_BYTES = 16 << 20
_ARCHIVES = (b"PK\x03\x04", b"\xfd7zXZ")


def text_pieces(source: Source, progress: Progress) -> Iterator[bytes]:
    """Checked UTF-8, however long its lines are. Of a shared file, this worker's part of each."""
    offset, line = 0, 1
    for piece in raw_pieces(source, progress):
        if offset == 0 and piece.startswith(_ARCHIVES):
            raise ValueError(
                f"{source.name} is a zip or xz archive. Unpack it, or compress the text with gzip."
            )
        if problem := _first_problem(piece):
            at, what = problem
            line += piece.count(b"\n", 0, at)
            raise ValueError(f"{source.name}, line {line:,} (byte {offset + at + 1:,}): {what}")
        offset, line = offset + len(piece), line + piece.count(b"\n")
        if source.sharers == 1:
            yield piece
        else:
            begin, end = (_cut(piece, source.share + i, source.sharers) for i in (0, 1))
            yield piece[begin:end] + b"\n"
    yield b"\n"


def raw_pieces(source: Source, progress: Progress) -> Iterator[bytes]:
    """Unchecked bytes."""
    text = b""
    with open_chunks(source, None, progress) as chunks:
        for chunk in chunks:
            if end := _after_last_space(text, len(text)):
                yield text[:end]
            if len(text) - end > MAX_WORD_BYTES:
                raise ValueError(
                    f"{source.name} goes on for {MAX_WORD_BYTES >> 20} MiB without a space. A "
                    "corpus is text with white space between its words."
                )
            text = text[end:] + chunk
    # DOS programs end a file with Ctrl-Z.
    yield text.removesuffix(b"\x1a")


def _after_last_space(text: bytes, end: int) -> int:
    last = -1
    for space in (b" ", b"\n", b"\t", b"\r"):
        last = max(last, text.rfind(space, last + 1, end))
    return last + 1


def _cut(piece: bytes, share: int, sharers: int) -> int:
    """Where a share begins: at the start of a line, unless that is far back."""
    if share == sharers:
        return len(piece)
    place, stride = len(piece) * share // sharers, len(piece) // sharers
    start_of_line = piece.rfind(b"\n", max(0, place - stride // 2), place) + 1
    return start_of_line or _after_last_space(piece, place)


def _first_problem(piece: bytes) -> tuple[int, str] | None:
    if not piece.isascii():
        try:
            piece.decode()
        except UnicodeDecodeError as error:
            is_utf16 = piece.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            return error.start, (
                f"0x{piece[error.start]:02x} is not UTF-8. Convert the file, such as with "
                f"`iconv -f {'utf-16' if is_utf16 else 'cp1252'} -t utf-8`."
            )
    if (at := piece.find(b"\0")) >= 0:
        return at, "a NUL byte. The file is not text, or is UTF-16 and must be converted to UTF-8."
    return None
