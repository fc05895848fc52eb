"""Notices that a member of a job has gone. One that is frozen or cut off closes no connection."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from tf_ps._periodic import Periodic
from tf_ps.errors import TableError
from tf_ps.jobs.job import Job, membership_of

Trouble = TypeVar("Trouble")

_LONGEST_PAUSE, _LOSS_IS_KNOWN_AFTER = 2.0, 3.0


def losses_in(roster: Sequence[str]) -> list[int]:
    """The members that died or failed."""
    return [member for member, state in enumerate(roster) if state in ("lost", "failed")]


def await_losses(job: Job) -> list[int]:
    """A death takes the servers a few seconds to tell."""
    deadline = time.monotonic() + 2 * _LOSS_IS_KNOWN_AFTER
    while membership_of(job) and time.monotonic() < deadline:
        if gone := losses_in(job.roster()):
            return gone
        time.sleep(0.2)
    return []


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
