"""Runs a model's training steps on the workers of a ParameterServerStrategy."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.compat.patching import Patch, patched
from tf_ps.distribute.sync.feed import Feed
from tf_ps.ops.step.optimizers import unwrapped
from tf_ps.table.table import settings_of

if TYPE_CHECKING:
    from tf_ps.training.model import Model

_QUEUED_FOR_EACH_WORKER = 2


class WorkerFeed:
    """Stands for the datasets that the workers make for themselves, and that must never end."""

    was_stopped = ran_out = False
    steps = None

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        dataset_function: Callable[[tf.distribute.InputContext], tf.data.Dataset],
    ) -> None:
        self.wants_stop: Callable[[], bool] = lambda: False
        self.element_spec = dataset_function(tf.distribute.InputContext()).element_spec
        self.iterator = iter(
            tf.distribute.coordinator.ClusterCoordinator(strategy).create_per_worker_dataset(
                lambda: strategy.distribute_datasets_from_function(dataset_function)
            )
        )
        self.taken = self._limit = 0

    def begin(self, limit: int | None) -> None:
        if limit is None:
            raise ValueError(
                "Under ParameterServerStrategy, a function's dataset needs `steps_per_epoch` and "
                "must repeat. Pass the dataset itself for passes that end with it."
            )
        self.taken, self._limit = 0, limit

    def end(self) -> None:
        """The workers' datasets go on."""

    def has_next(self) -> bool:
        return not self.stops() and self.taken < self._limit

    def stops(self) -> bool:
        self.was_stopped = self.wants_stop()
        return self.was_stopped


class CoordinatedSteps:
    """A train function. A call queues steps, and returns the logs of the latest that has ended."""

    def __init__(self, model: "Model", step: Callable[[Any], Any]) -> None:
        self._model, self._step, self._strategy = model, step, model.distribute_strategy
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self._strategy)
        cpus = [device.name for device in tf.config.list_logical_devices("CPU")]
        workers = max(1, sum(name.startswith("/job:worker/") for name in cpus))
        self._most_queued = _QUEUED_FOR_EACH_WORKER * workers
        self._queued: deque[tf.distribute.coordinator.RemoteValue] = deque()
        self._logs: dict[str, Any] = {}
        self._traced: tuple[Any, Any] = (None, None)

    def __call__(self, feed: Feed | WorkerFeed) -> dict[str, Any]:
        function = self._function()
        for _ in range(self._model.steps_per_execution):
            if not feed.has_next():
                break
            if isinstance(feed, WorkerFeed):
                feed.taken += 1
            source = feed.iterator if isinstance(feed, WorkerFeed) else next(feed).parts[0]
            self._queued.append(self._coordinator.schedule(function, (source,)))
        while len(self._queued) > self._most_queued:
            try:
                self._logs = self._queued.popleft().fetch()
            except tf.errors.CancelledError:
                self.join()  # raises the error for which it was cancelled
                raise
        return self._logs

    def join(self) -> None:
        self._queued.clear()
        self._coordinator.join()

    def _function(self) -> Any:
        """Traced anew when a table's settings change: they reach the workers inside the graph."""
        settings = [settings_of(table) for table in self._model.tables]
        if settings != self._traced[0]:
            self._traced = settings, tf.function(self._run, autograph=False, reduce_retracing=True)
        return self._traced[1]

    def _run(self, source: Any) -> Any:
        data = next(source) if isinstance(source, tf.distribute.DistributedIterator) else source
        with patched(_counting_atomically(self._model)):
            logs = self._strategy.run(self._step, (data,))
        return self._strategy.experimental_local_results(logs)[0]


def _counting_atomically(model: "Model") -> Iterator[Patch]:
    """Keras counts by reading and then writing, so workers would overwrite each other's counts."""
    for metric in model.metrics:
        yield metric, "update_state", functools.partial(_add, metric, metric.update_state)
    counter = private_api.step_counter(unwrapped(model.optimizer))
    yield counter, "assign_add", counter.value.assign_add


def _add(
    metric: keras.Metric, update_state: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    zeros = [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in metric.variables]
    with keras.StatelessScope(zeros) as scope:
        update_state(*args, **kwargs)
    for variable in metric.variables:
        variable.value.assign_add(scope.get_current_value(variable))
