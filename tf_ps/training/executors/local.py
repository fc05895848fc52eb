"""The executor whose dense step runs on one device of this process, in the caller's thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ps.distribute.sync.batch_shares import as_tensors
from tf_ps.distribute.sync.feed import Shares
from tf_ps.graph.placement import on_cpu
from tf_ps.training.executors.stage_threads import Future, StageThreads
from tf_ps.training.executors.stages import Front, Stages, Trained
from tf_ps.training.step import TrainingStep


class InFlight(NamedTuple):
    stages: Stages
    shares: Shares
    front: Front
    trained: Trained | None = None


class Executor:
    """What the driver asks of whoever runs the dense step. Other executors change parts of it."""

    is_remote = False  # then a batch is trained on as soon as it is submitted
    reads_in_a_thread = True

    def __init__(self, step: TrainingStep) -> None:
        self.step = step
        self.device: str | None = step.split.device

    def has_next(self, iterator: Any) -> bool:
        """False if that is known before reading."""
        return True

    def read(self, iterator: Any) -> Shares:
        """Raises StopIteration at the end."""
        with on_cpu():
            return Shares([as_tensors(next(iterator))], tf.zeros([]))

    def make_stages(self, specs: Shares) -> Stages:
        return Stages(self.step, self.device, self._on_each, specs, self.is_remote)

    def _on_each(self, function: Callable[[Any], Any], parts: Sequence[Any], *_: object) -> Any:
        return [function(parts[0])]

    @contextmanager
    def fitting(self, threads: StageThreads) -> Iterator[None]:
        yield

    def submit(self, looked_up: Future) -> Future:
        """Starts what can be done before the dense step. Both futures give an `InFlight`."""
        return looked_up

    def train(self, batch: InFlight, threads: StageThreads) -> Trained:
        with threads.clock.timing("tower"):
            return batch.stages.dense(batch.front)

    def fetch_weights(self, to_write: bool) -> None:
        """Makes this process's dense weights those of the steps so far."""

    def end_epoch(self) -> None:
        """No batch is under way any more."""

    def finish(self) -> None:
        """Ends a fit that succeeded."""
