"""What a snapshot has made needless leaves the data directory, and harms no other file."""

import os
from contextlib import closing

import pytest

from tf_ps.server.wal.directory import Directory

LARGE = 40 << 20


@pytest.fixture
def directory(tmp_path):
    with closing(Directory(tmp_path / "data")) as directory:
        for kind, position in (("snapshot", 1), ("journal", 2), ("snapshot", 5), ("journal", 6)):
            directory.file(kind, position).touch()
            os.truncate(directory.file(kind, position), LARGE)
        yield directory


def test_a_large_file_is_freed_in_pieces(directory):
    with directory.file("journal", 2).open("rb") as old:
        directory.remove_before(5)
        assert os.fstat(old.fileno()).st_size <= 16 << 20
    assert (directory.positions("snapshot"), directory.positions("journal")) == ([5], [6])
    assert directory.bytes_of("snapshot") == directory.bytes_of("journal") == LARGE


def test_a_backup_made_of_hard_links_stays_whole(directory, tmp_path):
    os.link(directory.file("snapshot", 1), tmp_path / "backup")
    directory.remove_before(5)
    assert directory.positions("snapshot") == [5]
    assert (tmp_path / "backup").stat().st_size == LARGE
