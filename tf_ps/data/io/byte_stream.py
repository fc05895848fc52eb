"""The bytes of a file, decompressed and converted, in chunks."""

import contextlib
import re
import zlib
from collections.abc import Generator, Iterator

import pyarrow as pa

from tf_ps.data.io.converter import Converter
from tf_ps.data.io.files import Source
from tf_ps.data.io.record_blocks import HEAD_BYTES, is_tfrecord
from tf_ps.data.progress import Progress

# Large enough to hide Python's work for each block, and small enough for the processor's cache.
CHUNK_BYTES = 2 << 20

_CODECS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}


@contextlib.contextmanager
def naming_errors(source: Source) -> Iterator[None]:
    """pyarrow's errors do not say which file was damaged."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise OSError(f"Cannot read {source.name}: {error}") from None


def is_parquet(source: Source) -> bool:
    if source.size < 8:
        return False
    with naming_errors(source), source.filesystem.open_input_file(source.path) as file:
        # A header may begin with these letters too, but no Thrift record follows it.
        return re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", file.read(5)) is not None


@contextlib.contextmanager
def open_chunks(
    source: Source, pipe_command: str | None, progress: Progress
) -> Iterator[Iterator[bytes]]:
    """A converter starts at once, and works ahead until its output is asked for."""
    chunks = _stored_chunks(source, progress)
    if pipe_command is None:
        with contextlib.closing(chunks):
            yield chunks
    else:
        with contextlib.closing(Converter(pipe_command, chunks, source.name)) as converter:
            yield converter.output()


def _codec(start: bytes) -> str | None:
    # The length of a first record may look like any of the marks.
    if is_tfrecord(start):
        return None
    # So may text look like zlib's, which only TFRecord files use. pyarrow's gzip reads it.
    with contextlib.suppress(zlib.error):
        if is_tfrecord(zlib.decompressobj().decompress(start, HEAD_BYTES)):
            return "gzip"
    return next((name for name, magic in _CODECS.items() if re.match(magic, start)), None)


def _stored_chunks(source: Source, progress: Progress) -> Generator[bytes, None, None]:
    with naming_errors(source), source.filesystem.open_input_file(source.path) as file:
        codec = _codec(file.read(1024))
        file.seek(0)
        stored = file
        if source.filesystem.type_name != "local":
            # Each read of an object is a request.
            stored = pa.BufferedInputStream(file, 8 * CHUNK_BYTES)
        stream = pa.CompressedInputStream(stored, codec) if codec else stored
        counted = 0
        while chunk := stream.read(CHUNK_BYTES):
            position = file.tell()
            progress.bytes_read += position - counted
            counted = position
            yield chunk
        progress.bytes_read += file.tell() - counted
