"""Turns chunks of bytes into blocks of whole lines in UTF-8, each line ending in a line feed."""

import codecs
import io
import itertools
import json
import logging
import math
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import charset_normalizer
import numpy as np

from tf_ps.data.progress import BadLines

MAX_LINE_BYTES = 16 << 20
TOO_LONG = f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
_SMALL_FILE_BYTES = 1 << 20
_GUESSED = ["utf_8", "cp1252"]

_logger = logging.getLogger("tf_ps")

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\xfd7zXZ": "compressed with xz. Use --pipe-command 'xz -d'",
    b"ARROW1\0": "an Arrow file. Save it as Parquet, or convert it with --pipe-command",
    b"PAR1\x15": "Parquet, which can be read only as a table, and neither compressed nor converted",
}


class Block(NamedTuple):
    text: bytes
    first_line: int


def text_blocks(chunks: Iterable[bytes], encoding: str | None, bad: BadLines) -> Iterator[Block]:
    """A line that is too long or cannot be decoded is reported, and left blank."""
    chunks = iter(chunks)
    start = next(chunks, b"")
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise ValueError(f"{bad.file} is {kind}.")
    # Despite its home, this knows only byte-order marks and the NUL bytes of UTF-16 and UTF-32.
    marked = json.detect_encoding(start)
    is_text = not {"\0", "\ufffd"} & set(start[:1024].decode(marked, "replace")[:-1])
    encoding = check_encoding(encoding)
    encoding = marked.removesuffix("-sig") if is_text and marked != "utf-8" else encoding
    chunks = itertools.chain([start], chunks)
    if encoding is not None and encoding.startswith(("utf-16", "utf-32")):
        chunks, encoding = _transcoded(chunks, encoding, bad.file), "utf-8"
    decoder = _Decoder(encoding, bad)
    blocks = _whole_lines(_with_line_feeds(chunks), bad)
    first = next(blocks, None)
    if first is None:
        return
    # Detection looks at the first block, which should have a small file's unterminated last line.
    if len(first.text) < _SMALL_FILE_BYTES and (second := next(blocks, None)):
        first = Block(first.text + second.text, first.first_line)
    for block in itertools.chain([first], blocks):
        yield decoder.to_utf8(block)


def first_with_text(blocks: Iterator[Block]) -> Block | None:
    """Takes it, and the blank ones before it."""
    return next((block for block in blocks if not block.text.isspace()), None)


def first_lines(block: Block, most: int) -> list[str]:
    """Those that are not blank."""
    lines = (line for line in io.BytesIO(block.text) if not line.isspace())
    return [line.decode() for line in itertools.islice(lines, most)]


def check_encoding(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        b"\n\0\0\0".decode(encoding, errors="replace")
    except LookupError:
        raise ValueError(f"The encoding {encoding!r} is unknown. Try utf-8 or cp1252.") from None
    return codecs.lookup(encoding).name


def _transcoded(chunks: Iterable[bytes], encoding: str, file: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise ValueError(f"{file} is cut short, or is not {encoding} throughout: {error}") from None


def _with_line_feeds(chunks: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for chunk in chunks:
        if after_return and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        after_return = chunk.endswith(b"\r")
        yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def _whole_lines(chunks: Iterable[bytes], bad: BadLines) -> Iterator[Block]:
    line, unfinished, too_long = 1, b"", False
    for chunk in chunks:
        first_end = chunk.find(b"\n")
        if not too_long and len(unfinished) + first_end % (len(chunk) + 1) > MAX_LINE_BYTES:
            bad.report_blanked(line, TOO_LONG)
            bad.settle(line - 1)  # its end may be gigabytes away
            unfinished, too_long = b"", True
        if first_end < 0:
            unfinished = b"" if too_long else unfinished + chunk
            continue
        end = chunk.rfind(b"\n") + 1
        text = unfinished + memoryview(chunk)[first_end if too_long else 0 : end]
        yield Block(text, line)
        line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        unfinished, too_long = chunk[end:], False
    # DOS programs end a file with Ctrl-Z.
    if unfinished := unfinished.removesuffix(b"\x1a"):
        yield Block(unfinished + b"\n", line)


class _Decoder:
    """Settles on UTF-8 or Windows-1252 at a file's first byte beyond ASCII."""

    def __init__(self, encoding: str | None, bad: BadLines) -> None:
        self._encoding, self._bad = encoding, bad
        self._guessed = self._decomposed = False

    def to_utf8(self, block: Block) -> Block:
        if block.text.isascii() and b"\0" not in block.text:
            return block
        if self._encoding is None and not block.text.isascii():
            self._guess(block.text)
        try:
            text = self._decode(block.text)
        except ValueError:
            lines = enumerate(block.text.split(b"\n"), block.first_line)
            text = "\n".join(self._decode_or_report(line, number) for number, line in lines)
        if not self._decomposed and not unicodedata.is_normalized("NFC", text):
            self._decomposed = True
            _logger.warning(
                "%s has characters that Unicode can write in two ways (it is not NFC). Such a "
                "category gets another key than in a file that writes it the usual way.",
                self._bad.file,
            )
        # Joined files have a byte-order mark in the middle.
        return Block(text.replace("\ufeff", "").encode(), block.first_line)

    def _guess(self, text: bytes) -> None:
        line = next(line for line in io.BytesIO(text) if not line.isascii())
        # No line is too odd to be read: a log's ids and codes are nothing like a language.
        fits = charset_normalizer.from_bytes(line, cp_isolation=_GUESSED, threshold=math.inf)
        self._guessed = [fit.encoding for fit in fits] == ["cp1252"]
        self._encoding = "cp1252" if self._guessed else "utf-8"
        if self._guessed:
            _logger.warning(
                "%s is not UTF-8, and is read as Windows-1252. --encoding names another encoding.",
                self._bad.file,
            )

    def _decode(self, text: bytes) -> str:
        if b"\0" in text:
            raise ValueError(
                "it holds a NUL byte, so the file is damaged or is not text. See --pipe-command"
            )
        if self._guessed and _holds_utf8(text):
            raise ValueError("it is UTF-8, unlike earlier lines. Name the encoding with --encoding")
        try:
            return text.decode(self._encoding or "utf-8")
        except UnicodeDecodeError as error:
            raise ValueError(
                f"byte {error.start + 1} (0x{text[error.start]:02x}) is not {self._encoding}. "
                "Name the file's encoding with --encoding"
            ) from None

    def _decode_or_report(self, line: bytes, number: int) -> str:
        try:
            return self._decode(line)
        except ValueError as error:
            problem = str(error)
        self._bad.report_blanked(number, problem)
        return ""


def _holds_utf8(text: bytes) -> bool:
    """Other encodings almost never form a valid sequence of several bytes."""
    return not text.decode(errors="ignore").isascii()
