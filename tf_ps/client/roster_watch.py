"""Notices that a member of a job has gone. One that is frozen or cut off closes no connection."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from tf_ps._periodic import Periodic
from tf_ps.client.job import Job
from tf_ps.errors import TableError

Trouble = TypeVar("Trouble")

_LONGEST_PAUSE = 2.0


def watch_roster(
    job: Job,
    find: Callable[[Sequence[str]], Trouble | None],
    patience: float,
    report: Callable[[Trouble], object],
) -> Periodic:
    """Reports once, when `find` has found trouble in the roster for `patience` seconds on end."""
    # Looks are counted, since a call may block for as long as a server takes to recover.
    pause, sightings = min(patience, _LONGEST_PAUSE), 0

    def look() -> None:
        nonlocal sightings
        with suppress(TableError, ValueError):  # the tables report their servers' faults
            sightings = sightings + 1 if (trouble := find(job.roster())) else 0
            if trouble and (sightings - 1) * pause >= patience:
                watch.stop()
                report(trouble)

    watch = Periodic("tf_ps_roster", pause, look)
    watch.start()
    return watch
