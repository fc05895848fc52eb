"""Keeps an asynchronous worker within a number of steps of the slowest one."""

import logging
import time

from tf_ps.client.job import Job
from tf_ps.protos.meeting_pb2 import TickRequest

logger = logging.getLogger("tf_ps")

_SAY_SO_AFTER = 30.0


class Pace:
    def __init__(self, job: Job, name: str, lead: int) -> None:
        assert job._attendance
        self._attendance, self._name, self._lead = job._attendance, name, lead
        self._clock = 0

    def start(self) -> None:
        """Before the pull that the next gradient is taken at."""
        self._clock = self._attendance.tick(self._name, TickRequest.START, self._clock).clock

    def stop(self) -> None:
        """The others no longer wait for this worker."""
        self._attendance.tick(self._name, TickRequest.STOP)

    def step(self) -> bool:
        """Waits for its turn. False if the others have run on, so that the gradient is too old."""
        say_so_at = time.monotonic() + _SAY_SO_AFTER
        while True:
            answer = self._attendance.tick(
                self._name, TickRequest.STEP, self._clock + 1, self._lead
            )
            if not answer.behind:
                self._clock = answer.clock
                return not answer.lapsed
            if time.monotonic() > say_so_at:
                logger.warning("max_staleness: waiting for the workers %s.", list(answer.behind))
                say_so_at += 10 * _SAY_SO_AFTER
