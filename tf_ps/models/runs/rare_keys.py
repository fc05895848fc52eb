"""Keeps a log's rare keys out of the tower, which would learn their few examples by heart."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tf_ps.config.admission import ScoreThreshold
from tf_ps.config.retention import Retention, Score
from tf_ps.table.table import Table, change_policy, settings_of

# With clicks in the score, having a vector would give a rare key's label away.
_SHOWS_ALONE = Score(nonclick=1, click=1)


@contextmanager
def wide_only_below(min_count: int, epochs: int, tables: Sequence[Table]) -> Iterator[None]:
    """A key that occurs less often in an epoch trains only its wide weight.

    A table is left alone if it keeps no counts, or has its own admission or retention.
    """
    admission = ScoreThreshold((min_count - 1) * epochs + 1)
    with ExitStack() as undo:
        for table in tables if min_count > 1 else ():
            before = settings_of(table)
            if before.counts and before.admission is None and before.retention == Retention():
                change_policy(table, admission=admission, score=_SHOWS_ALONE)
                undo.callback(change_policy, table, admission=None, score=before.score)
        yield
