"""Keeps an asynchronous worker within a number of steps of the slowest one."""

import logging
import time

from tf_ps.jobs.job import Job, membership_of
from tf_ps.protos.meeting_pb2 import TickRequest

logger = logging.getLogger("tf_ps")

_SAY_SO_AFTER = 30.0


class BoundedStaleness:
    def __init__(self, job: Job, name: str, max_staleness: int) -> None:
        membership = membership_of(job)
        assert membership
        self._membership, self._name, self._max_staleness = membership, name, max_staleness
        self._clock = 0

    def start(self) -> None:
        """Before the pull that the next gradient is taken at."""
        self._clock = self._membership.tick(self._name, TickRequest.START, self._clock).clock

    def stop(self) -> None:
        """The others no longer wait for this worker."""
        self._membership.tick(self._name, TickRequest.STOP)

    def step(self) -> bool:
        """Waits for the slowest. False if the others have run on, so the gradient is too old."""
        say_so_at = time.monotonic() + _SAY_SO_AFTER
        while True:
            answer = self._membership.tick(
                self._name, TickRequest.STEP, self._clock + 1, self._max_staleness
            )
            if not answer.behind:
                self._clock = answer.clock
                return not answer.lapsed
            if time.monotonic() > say_so_at:
                logger.warning("max_staleness: waiting for the workers %s.", list(answer.behind))
                say_so_at += 10 * _SAY_SO_AFTER
