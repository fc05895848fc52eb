"""Notices that a member of a job has gone. One that is frozen or cut off closes no connection."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from tf_ps._periodic import Periodic
from tf_ps.client.job import Job
from tf_ps.errors import TableError

_LONGEST_PAUSE = 2.0


def watch_roster(
    job: Job,
    find: Callable[[Sequence[str]], str | None],
    patience: float,
    report: Callable[[str], object],
) -> Periodic:
    """Reports once, when `find` has found trouble in the roster for `patience` seconds on end."""
    since: float | None = None

    def look() -> None:
        nonlocal since
        with suppress(TableError, ValueError):  # the tables report their servers' faults
            if not (trouble := find(job.roster())):
                since = None
            elif since is None:
                since = time.monotonic()
            elif time.monotonic() - since >= patience:
                watch.stop()
                report(trouble)

    watch = Periodic("tf_ps_roster", min(patience, _LONGEST_PAUSE), look)
    watch.start()
    return watch
