"""The train function of a pipeline, which keeps several batches under way."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import tensorflow as tf

from tf_ps.distribute.sync.feed import Feed, Shares
from tf_ps.training.executors.local import Executor, InFlight
from tf_ps.training.executors.stage_threads import Clock, Future, StageThreads
from tf_ps.training.executors.tracing import Traces


class _NoMoreBatches(Exception):
    pass


class Driver:
    """Reads and looks up ahead, and updates behind, while the caller's thread trains in order.

    So callbacks see the dense weights between two steps, as they would without a pipeline.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor, self.hooks, self.clock = executor, executor.step.hooks, Clock()
        self._model, self._options = executor.step.model, executor.step.options
        self._traces = Traces(executor.make_stages)
        self._threads = StageThreads(self.clock, threaded=False)
        self._caller = threading.current_thread()
        self._ahead: deque[Future] = deque()
        self._behind: deque[list[Future]] = deque()  # for each step, what is left to do
        self._latest: list[Future] = []
        self._depth, self._budget = 0, float("inf")
        self._is_traced = self._is_fitting = False
        self._logs: Any = None

    @property
    def pending(self) -> int:
        """The batches that have been taken and not yet trained on."""
        return len(self._ahead)

    def __call__(self, iterator: Any) -> Any:
        """Keras' train function."""
        if self._is_fitting and not isinstance(iterator, tf.data.Iterator | Feed):
            raise ValueError("With a pipeline, `train_on_batch` cannot be called during `fit`.")
        if self.executor.is_remote and not self._is_fitting:
            raise ValueError("A heterogeneous worker serves `fit`, and not `train_on_batch`.")
        logs = None
        try:
            for _ in range(self._model.steps_per_execution):
                self._look_ahead(iterator)
                logs = self._step()
                if self._depth:
                    self._look_ahead(iterator)
        except _NoMoreBatches:
            self._ahead.clear()
            if logs is None:
                raise StopIteration from None
        return logs

    def _look_ahead(self, iterator: Any) -> None:
        def read() -> Shares:
            try:
                return self.executor.read(iterator)
            except StopIteration:
                raise _NoMoreBatches from None

        while self.pending <= self._depth and self._budget > 0 and self.executor.has_next(iterator):
            self._budget -= 1
            if self._is_traced and self.executor.reads_in_a_thread:
                shares = self._threads.submit("read", read)
            else:
                shares = Future.of(read())
                # Here, since Keras keeps its settings for each thread.
                self._traces.of(shares.value)
                self._is_traced = True
            # A batch's rows lack at most `depth` updates, because its lookup waits for the others.
            gates = []
            while len(self._behind) + self.pending > self._depth:
                gates += self._behind.popleft()
            looked_up = self._threads.submit("lookup", self._look_up, shares, *gates)
            self._ahead.append(self.executor.submit(looked_up))

    def _look_up(self, shares: Shares, *_: object) -> InFlight:
        stages = self._traces.of(shares)
        return InFlight(stages, shares, stages.lookup(shares))

    def _step(self) -> Any:
        if not self._ahead:
            raise _NoMoreBatches
        with self.clock.timing("waiting"):
            batch: InFlight = self._threads.wait(self._ahead.popleft())
        stages, (results, logs) = batch.stages, self.executor.train(batch, self._threads)

        def update() -> None:
            assert stages.update
            stages.update(batch.front.saved, [result.feedback for result in results])

        def after(*_: object) -> None:
            if stages.measure:
                self._logs = stages.measure(batch.front.parts[0].batch, results[0])
            for data, result in zip(batch.shares.parts, results, strict=True):
                if self._options.after_step:
                    self._options.after_step(data, result.predictions.outputs)

        left = [self._threads.submit("update", update, fatal=True)] if stages.update else []
        if stages.measure or self._options.after_step:
            # Not fatal, which would drop the pushes of steps that the tower has made. Its error
            # passes from one to the next, and stops the batch that waits for it.
            left.append(self._threads.submit("after", after, *self._latest[-1:]))
        self._latest = left
        if not self._depth or (stages.measure and self._logs is None):
            self._wait_for_the_latest()
        self._behind.append(left)
        self.clock.sums["steps"] += 1
        return self._logs if stages.measure else logs

    def _wait_for_the_latest(self) -> None:
        with self.clock.timing("waiting"):
            for future in self._latest:
                self._threads.wait(future)

    @contextmanager
    def fitting(self) -> Iterator[keras.callbacks.Callback]:
        """Gives the callback that must come first. Outside, each step is done when it returns."""
        self._depth, self._caller = self._options.depth, threading.current_thread()
        self._threads = StageThreads(self.clock, self._depth > 0 or self.executor.is_remote)
        self._is_fitting = True
        try:
            with self.executor.fitting(self._threads):
                yield _EpochCallback(self)
        except Exception:
            with suppress(Exception):  # what the tower has learnt from, the tables should too
                self.settle()
            raise
        finally:
            self._threads.close()
            self._threads = StageThreads(self.clock, threaded=False)
            self._depth, self._budget, self._latest = 0, float("inf"), []
            self._is_fitting = False
            self._ahead.clear()
            self._behind.clear()

    def begin_epoch(self, steps: int | None) -> None:
        """The next epoch may go on with the same iterator, so none of its batches is taken."""
        each = self._model.steps_per_execution
        self._budget, self._logs = -(-steps // each) * each if steps else float("inf"), None

    def end_epoch(self) -> None:
        with suppress(_NoMoreBatches):  # after `stop_training`, a remote tower has had these
            while self._ahead and self.executor.is_remote:
                self._step()
        self._ahead.clear()
        self.executor.end_epoch()
        self.settle(weights=True)

    def settle(self, weights: bool = False, to_write: bool = False) -> None:
        """Waits until the tables and the metrics have all that the tower has trained on."""
        if threading.current_thread() is self._caller and tf.executing_eagerly():
            self._wait_for_the_latest()
            if weights and self._is_fitting:
                self.executor.fetch_weights(to_write)


def settle(model: keras.Model, weights: bool = False, to_write: bool = False) -> None:
    """For whoever uses the model between two steps of its pipeline, if it has one."""
    if isinstance(model.train_function, Driver):
        model.train_function.settle(weights, to_write)


class _EpochCallback(keras.callbacks.Callback):
    """The first callback, so that the others find nothing under way."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._driver.begin_epoch(self.params.get("steps"))

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._driver.end_epoch()

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        self._driver.executor.finish()
