"""Keeps a log's rare keys out of the tower, which would learn their few examples by heart."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tf_ps.config.admission import ScoreThreshold
from tf_ps.config.retention import Retention, Score
from tf_ps.table.table import Table, change_policy, settings_of

# No user would choose this unit, so a later run knows the policy that a killed one left behind.
_SHOW = 2.0**-20
# With clicks in the score, having a vector would give a rare key's label away.
_SHOWS_ALONE = Score(nonclick=_SHOW, click=_SHOW)


@contextmanager
def wide_only_below(min_count: int, epochs: int, tables: Sequence[Table]) -> Iterator[None]:
    """A key that occurs less often in an epoch trains only its wide weight."""
    admission = ScoreThreshold(((min_count - 1) * epochs + 1) * _SHOW)
    with ExitStack() as undo:
        for table in tables:
            if table.score == _SHOWS_ALONE:
                _admit_all(table)
            if min_count == 1:
                continue
            own = table.admission, table.retention, table.score, settings_of(table).counts
            if own == (None, Retention(), Score(), True):
                undo.callback(_admit_all, table)
                change_policy(table, admission=admission, score=_SHOWS_ALONE)
            else:
                warnings.warn(
                    f"--min-count does not apply to table '{table.name}', which keeps no counts, "
                    "or has its own admission, retention or score.",
                    stacklevel=1,
                )
        yield


def _admit_all(table: Table) -> None:
    change_policy(table, admission=None, score=Score())
