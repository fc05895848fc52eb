import pytest

from tf_ps.data import batches
from tf_ps.data.formats.structured import parquet
from tf_ps.data.io import byte_stream


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a file of a few kilobytes cross as many block boundaries as a large one."""
    monkeypatch.setattr(byte_stream, "CHUNK_BYTES", 509)
    monkeypatch.setattr(parquet, "_BLOCK_ROWS", 37)
    monkeypatch.setattr(batches, "_PIECE_BYTES", 1000)
