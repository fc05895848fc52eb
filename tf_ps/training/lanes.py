"""The threads of a pipeline. Each does one stage's jobs in order."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

# A reader may be blocked on a stream that has nothing to give.
_SECONDS_TO_END = 2.0


class Ticket:
    """A job's outcome."""

    def __init__(self) -> None:
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None


class Clock:
    """Sums seconds and counts by name. Each name has one writing thread."""

    def __init__(self) -> None:
        self.sums: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, time.perf_counter() - start)

    def add(self, name: str, seconds: float) -> None:
        self.sums[name] += seconds
        self.sums[f"{name}.calls"] += 1


class Lanes:
    """Whoever submits bounds the queues, by waiting for earlier tickets.

    Not concurrent.futures' executors, whose threads would hold up the interpreter's exit.
    """

    def __init__(self, clock: Clock, threaded: bool) -> None:
        self._clock, self._threaded = clock, threaded
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._lanes: dict[str, tuple[threading.Thread, queue.SimpleQueue[Any]]] = {}

    def submit(
        self, lane: str, work: Callable[..., Any], *inputs: Ticket, fatal: bool = False
    ) -> Ticket:
        """Runs `work` on the values of `inputs`, or passes on the first one's error.

        An error travels with its batch, so the batches before it still train. A `fatal` one stops
        all lanes at once.
        """
        ticket = Ticket()
        if not self._threaded:
            self._do(lane, work, inputs, False, ticket)
            if fatal:
                self.wait(ticket)
            return ticket
        if lane not in self._lanes:
            jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
            name = f"tf_ps_{lane}"
            thread = threading.Thread(target=self._serve, args=[jobs], name=name, daemon=True)
            self._lanes[lane] = thread, jobs
            thread.start()
        self._lanes[lane][1].put((lane, work, inputs, fatal, ticket))
        return ticket

    def wait(self, ticket: Ticket) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: ticket.done or self._failure)
        self.check()
        if ticket.error is not None:
            raise ticket.error
        return ticket.value

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def close(self) -> None:
        """Jobs that have not begun never will."""
        self.fail(CancelledError())
        for _, jobs in self._lanes.values():
            jobs.put(None)
        deadline = time.monotonic() + _SECONDS_TO_END
        for thread, _ in self._lanes.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self, jobs: "queue.SimpleQueue[Any]") -> None:
        while job := jobs.get():
            self._do(*job)
            del job  # and its tensors

    def _do(
        self,
        lane: str,
        work: Callable[..., Any],
        inputs: tuple[Ticket, ...],
        fatal: bool,
        ticket: Ticket,
    ) -> None:
        try:
            values = [self.wait(one) for one in inputs]
            self.check()
            start = time.perf_counter()
            ticket.value = work(*values)
            self._clock.add(lane, time.perf_counter() - start)
        except BaseException as error:
            ticket.error = error
            if fatal:
                self.fail(error)
        with self._changed:
            ticket.done = True
            self._changed.notify_all()
