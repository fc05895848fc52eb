"""When a snapshot is due. The disk space that the docs ask for rests on these bounds."""

import pytest

from tf_ps.server.wal.compactor import Compactor


@pytest.mark.parametrize(
    ("rows", "snapshot", "longest_journal"),
    [(1000, 1000, 2000), (10, 10, 100), (1000, 2101, 0)],
    ids=["twice the rows", "the floor", "most rows have gone"],
)
def test_a_snapshot_is_due_one_byte_past_the_longest_journal(rows, snapshot, longest_journal):
    work = longest_journal
    compactor = Compactor(lambda: None, lambda: work, lambda: rows, floor=100)
    compactor.snapshot_bytes = snapshot
    assert not compactor._is_due()
    work += 1
    assert compactor._is_due()
