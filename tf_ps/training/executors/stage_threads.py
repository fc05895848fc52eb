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


class Future:
    """A job's outcome."""

    def __init__(self) -> None:
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None

    @classmethod
    def of(cls, value: Any) -> "Future":
        future = cls()
        future.value, future.done = value, True
        return future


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


class StageThreads:
    """Whoever submits bounds the queues, by waiting for earlier futures.

    Not concurrent.futures' executors, whose threads would hold up the interpreter's exit.
    """

    def __init__(self, clock: Clock, threaded: bool) -> None:
        self.clock, self._threaded = clock, threaded
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._stages: dict[str, tuple[threading.Thread, queue.SimpleQueue[Any]]] = {}

    def submit(
        self, stage: str, work: Callable[..., Any], *inputs: Future, fatal: bool = False
    ) -> Future:
        """Runs `work` on the values of `inputs`, or passes on the first one's error.

        An error travels with its batch, so the batches before it still train. A `fatal` one stops
        all stages at once.
        """
        future = Future()
        if not self._threaded:
            self._do(stage, work, inputs, False, future)
            if fatal:
                self.wait(future)
            return future
        if stage not in self._stages:
            jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
            name = f"tf_ps_{stage}"
            thread = threading.Thread(target=self._serve, args=[jobs], name=name, daemon=True)
            self._stages[stage] = thread, jobs
            thread.start()
        self._stages[stage][1].put((stage, work, inputs, fatal, future))
        return future

    def wait(self, future: Future) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: future.done or self._failure)
        self.check()
        if future.error is not None:
            raise future.error
        return future.value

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
        for _, jobs in self._stages.values():
            jobs.put(None)
        deadline = time.monotonic() + _SECONDS_TO_END
        for thread, _ in self._stages.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self, jobs: "queue.SimpleQueue[Any]") -> None:
        while job := jobs.get():
            self._do(*job)
            del job  # and its tensors

    def _do(
        self,
        stage: str,
        work: Callable[..., Any],
        inputs: tuple[Future, ...],
        fatal: bool,
        future: Future,
    ) -> None:
        try:
            values = [self.wait(one) for one in inputs]
            self.check()
            start = time.perf_counter()
            future.value = work(*values)
            self.clock.add(stage, time.perf_counter() - start)
        except BaseException as error:
            future.error = error
            if fatal:
                self.fail(error)
        with self._changed:
            future.done = True
            self._changed.notify_all()
