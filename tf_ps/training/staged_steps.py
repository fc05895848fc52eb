"""Train functions that keep several batches under way."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import tensorflow as tf

from tf_ps.distribute.batch_shares import as_tensors
from tf_ps.ops.placement import on_cpu
from tf_ps.training.lanes import Clock, Lanes, Ticket
from tf_ps.training.pipeline import Pipeline


class NoMoreBatches(Exception):
    pass


class StagedSteps(ABC):
    """Reads and prepares batches ahead, while the caller's thread trains on them in order.

    So callbacks see the dense weights between two steps, as they would without a pipeline.
    """

    mode: str  # for the stage report
    _waits_on_others = False  # in calls that only another thread can give up on

    def __init__(self, model: keras.Model, options: Pipeline) -> None:
        self.model, self.options, self.clock = model, options, Clock()
        self._depth = 0
        self._lanes = Lanes(self.clock, threaded=False)
        self._caller = threading.current_thread()
        self._ahead: deque[Ticket] = deque()
        self._behind: deque[list[Ticket]] = deque()  # for each step, what is left to do
        self._budget = float("inf")
        self._latest: list[Ticket] = []
        self._is_traced = self._is_fitting = False

    @abstractmethod
    def _trace(self, data: Any) -> None:
        """Gets ready for batches like this one."""

    @abstractmethod
    def _prepare(self, data: Ticket, *gates: Ticket) -> Ticket:
        """Submits what comes before the training, to begin when the `gates` are done."""

    @abstractmethod
    def _train(self, prepared: Any) -> tuple[Any, list[Ticket]]:
        """Gives the logs, and the jobs that it left behind."""

    def __call__(self, iterator: Iterator[Any]) -> Any:
        """Keras' train function."""
        logs = None
        self.clock.sums["calls"] += 1
        if self._is_fitting and not isinstance(iterator, tf.data.Iterator):
            raise ValueError("With a pipeline, `train_on_batch` cannot be called during `fit`.")
        try:
            for _ in range(self.model.steps_per_execution):
                self._look_ahead(iterator)
                logs = self._step()
                if self._depth:
                    self._look_ahead(iterator)
        except NoMoreBatches:
            self._ahead.clear()
            if logs is None:
                raise StopIteration from None
        return logs

    def _step(self) -> Any:
        if not self._ahead:
            raise NoMoreBatches
        with self.clock.timing("waiting"):
            prepared = self._lanes.wait(self._ahead.popleft())
        logs, self._latest = self._train(prepared)
        self._behind.append(self._latest)
        self.clock.sums["steps"] += 1
        return logs

    def _look_ahead(self, iterator: Iterator[Any]) -> None:
        while len(self._ahead) <= self._depth and self._budget > 0:
            self._budget -= 1
            if self._is_traced:
                data = self._lanes.submit("read", lambda: _read(iterator))
            else:  # here, since Keras keeps its settings for each thread
                data = Ticket()
                data.value, data.done = _read(iterator), True
                self._trace(data.value)
                self._is_traced = True
            gates = []
            while len(self._behind) + len(self._ahead) > self._depth:
                gates += self._behind.popleft()
            self._ahead.append(self._prepare(data, *gates))

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Outside it, as for `train_on_batch`, each step is done when it returns."""
        self._depth, self._caller = self.options.depth, threading.current_thread()
        self._lanes = Lanes(self.clock, threaded=self._depth > 0 or self._waits_on_others)
        self._is_fitting = True
        try:
            yield
        except Exception:
            with suppress(Exception):  # what the tower has learnt from, the tables should too
                self.settle()
            raise
        finally:
            self._lanes.close()
            self._lanes = Lanes(self.clock, threaded=False)
            self._depth, self._budget, self._latest = 0, float("inf"), []
            self._is_fitting = False
            self._ahead.clear()
            self._behind.clear()

    def begin_epoch(self, steps: int | None) -> None:
        """The next epoch may go on with the same iterator, so none of its batches is taken."""
        each = self.model.steps_per_execution
        self._budget = -(-steps // each) * each if steps else float("inf")

    def end_epoch(self) -> None:
        self.settle()
        self._ahead.clear()

    def end_fit(self) -> None:  # noqa: B027
        """Before the callbacks hear of it."""

    def settle(self) -> None:
        """Waits until the tables and the metrics have all that the tower has trained on."""
        if threading.current_thread() is self._caller and tf.executing_eagerly():
            with self.clock.timing("waiting"):
                for ticket in self._latest:
                    self._lanes.wait(ticket)

    def before_reading_weights(self) -> None:
        self.settle()

    def before_writing_weights(self) -> None:
        self.settle()


def _read(iterator: Iterator[Any]) -> Any:
    with on_cpu():
        try:
            data = next(iterator)
        except StopIteration:
            raise NoMoreBatches from None
        return as_tensors(data)
