"""A snapshot's file holds its frames exactly, wherever they end among its buffers."""

import errno
import resource
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests import jobs
from tf_ps.server.wal import frames
from tf_ps.server.wal.snapshot_file import BUFFER_BYTES, SnapshotFile

MIB, HEAD = 1 << 20, frames.HEADER_BYTES + 24


@pytest.mark.parametrize("under", [None, "/dev/shm"], ids=["on a disk", "in memory"])
@pytest.mark.parametrize(
    "sizes",
    [[HEAD], [4096], [BUFFER_BYTES], [BUFFER_BYTES - 1, HEAD], [MIB + 1, 3 * BUFFER_BYTES, 100]],
    ids=["no bytes", "one block", "one buffer", "a head across two", "both buffers again"],
)
def test_frames_come_back(under, sizes):
    random = np.random.default_rng(0)
    written = [frames.Frame(7 + i, [b"", random.bytes(n - HEAD)]) for i, n in enumerate(sizes)]
    with (
        tempfile.TemporaryDirectory(dir=under) as folder,
        SnapshotFile(path := Path(folder, "draft")) as file,
    ):
        for frame in written:
            file.write(frame.position, frame.parts)
        file.finish()
        assert (file.position, file.size) == (7, sum(sizes))
        assert list(frames.read(path)) == written


def write_past_a_limit_within_a_block():
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB + 1, MIB + 1))
    for size in (3 * MIB, BUFFER_BYTES + MIB, 3 * BUFFER_BYTES):
        with pytest.raises(OSError) as caught, SnapshotFile(Path("draft")) as file:
            file.write(1, [bytes(size)])
            file.finish()
        assert caught.value.errno == errno.EFBIG


def test_a_write_that_is_cut_short_names_its_cause_and_leaves_no_draft(tmp_path):
    jobs.run(jobs.command_for(write_past_a_limit_within_a_block), cwd=tmp_path)
    assert not list(tmp_path.iterdir())
