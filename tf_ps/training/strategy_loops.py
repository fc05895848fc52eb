"""`fit`, `evaluate` and `predict` under a tf.distribute strategy, where Keras' own loops fail.

Each takes the arguments of its Keras namesake, by name.
"""

import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.distribute.chief import own_callbacks
from tf_ps.distribute.sync.feed import Feed, is_dataset_function
from tf_ps.distribute.sync.peers import Peers
from tf_ps.graph.replicas import is_coordinated
from tf_ps.graph.tracing import build_by_tracing
from tf_ps.jobs.job import current_job
from tf_ps.layers.table_state import is_stand_in
from tf_ps.metrics.summed_metrics import plain_logs
from tf_ps.table.table import placed_of
from tf_ps.training.executors.coordinator import CoordinatedSteps, WorkerFeed
from tf_ps.training.executors.replicas import joined

if TYPE_CHECKING:
    from tf_ps.training.model import Model


class StrategyLoops:
    def __init__(self, model: "Model") -> None:
        self._model, self._strategy = model, model.distribute_strategy
        self._peers = Peers(self._strategy)

    def fit(self, given: SimpleNamespace) -> keras.callbacks.History:
        model = self._model
        self._check_spans_job()
        data, held_out = (given.x, given.y, given.sample_weight), given.validation_data
        if given.validation_split and held_out is None:
            data, held_out = private_api.train_validation_split(data, given.validation_split)
        with self._peers.explaining_losses():
            feed = self._training_feed(*data, given)
            self._build(feed, optimizer=True)
            validation = None
            if held_out is not None:
                size = given.validation_batch_size or given.batch_size
                x, y, weight = keras.utils.unpack_x_y_sample_weight(held_out)
                validation = self._feed(x, y, weight, size)
            steps = given.steps_per_epoch or feed.steps
            callbacks = self._callbacks(given, add_history=True, epochs=given.epochs, steps=steps)
            model.stop_training = False
            feed.wants_stop = lambda: model.stop_training
            model.make_train_function()
            callbacks.on_train_begin()
            # Only now, because the chief may just have restored a backup.
            self._take_from_chief(model.optimizer.variables)
            first = int(
                self._peers.gather([private_api.restored_epoch(model) or given.initial_epoch])[0, 0]
            )
            logs = None
            for epoch in range(first, given.epochs):
                model.reset_metrics()
                callbacks.on_epoch_begin(epoch)
                logs = self._train_epoch(feed, given.steps_per_epoch, callbacks)
                if validation is not None and private_api.validates(
                    model, epoch, given.validation_freq
                ):
                    self._take_averages_from_chief()
                    scores = self._score(validation, given.validation_steps, callbacks)
                    logs |= {f"val_{name}": value for name, value in scores.items()}
                callbacks.on_epoch_end(epoch, logs)
                # This also keeps the others from training on while the chief saves.
                if self._peers.total([model.stop_training or feed.was_stopped])[0]:
                    model.stop_training = True
                    break
            if given.epochs > 0:
                model.optimizer.finalize_variable_values(model.trainable_weights)
            callbacks.on_train_end(logs)
            self._take_from_chief()  # which may have restored its best weights
        return model.history

    def evaluate(self, given: SimpleNamespace) -> Any:
        with self._peers.explaining_losses():
            feed = self._feed(given.x, given.y, given.sample_weight, given.batch_size)
            self._build(feed)
            self._take_from_chief()
            callbacks = self._callbacks(given, epochs=1, steps=given.steps or feed.steps)
            logs = self._score(feed, given.steps, callbacks)
        return logs if given.return_dict else private_api.metrics_in_order(self._model, logs)

    def predict(self, given: SimpleNamespace) -> Any:
        """Each process gets the predictions for what it passes, from its own replicas."""
        model, outputs = self._model, []
        with self._peers.explaining_losses():
            feed = Feed(
                self._strategy, self._peers, given.x, alone=True, batch_size=given.batch_size
            )
            self._build(feed, compiled=False)
            self._take_from_chief()
        model.make_predict_function()

        def predict(batches: Feed) -> dict[str, Any]:
            outputs.append(model.predict_function(batches))
            return {"outputs": outputs[-1]}

        callbacks = self._callbacks(given, epochs=1, steps=given.steps or feed.steps)
        model.stop_predicting = False
        feed.wants_stop = lambda: model.stop_predicting
        callbacks.on_predict_begin()
        hooks = callbacks.on_predict_batch_begin, callbacks.on_predict_batch_end
        _run(feed, given.steps, predict, *hooks)
        callbacks.on_predict_end()
        if not outputs:
            raise ValueError("There is nothing to predict: the data has no batch.")
        return tf.nest.map_structure(
            lambda value: value.numpy() if isinstance(value, tf.Tensor) else value, joined(outputs)
        )

    def _check_spans_job(self) -> None:
        job = current_job()
        if job.role == "worker" and job.workers not in (1, self._peers.size):
            raise ValueError(
                f"The job has {job.workers} workers, but this {type(self._strategy).__name__} "
                f"spans {self._peers.size}, so they would train different towers on the same "
                "tables. Use tf_ps.distribute.synchronous_strategy(), or no strategy."
            )

    def _training_feed(
        self, x: Any, y: Any, weight: Any, given: SimpleNamespace
    ) -> Feed | WorkerFeed:
        if is_coordinated(self._strategy) and is_dataset_function(x):
            if any(value is not None for value in (y, weight, given.class_weight)):
                raise ValueError("A function's dataset must bring its own labels and weights.")
            return WorkerFeed(self._strategy, x)
        options = {"shuffle": given.shuffle, "class_weight": given.class_weight}
        steps = given.steps_per_epoch
        return self._feed(x, y, weight, given.batch_size, steps_per_epoch=steps, **options)

    def _feed(self, x: Any, y: Any, weight: Any, batch_size: int | None, **options: Any) -> Feed:
        options |= {"y": y, "sample_weight": weight, "batch_size": batch_size}
        return Feed(self._strategy, self._peers, x, **options)

    def _train_epoch(
        self, feed: Feed | WorkerFeed, steps: int | None, callbacks: keras.callbacks.CallbackList
    ) -> dict[str, Any]:
        model = self._model
        hooks = callbacks.on_train_batch_begin, callbacks.on_train_batch_end
        # Looked up for each call, since a callback may replace it.
        pending = lambda: getattr(model.train_function, "pending", 0)  # noqa: E731
        logs = _run(feed, steps, lambda batches: model.train_function(batches), *hooks, pending)
        function = getattr(model.train_function, "inner", model.train_function)
        if isinstance(function, CoordinatedSteps):
            function.join()
        logs = self._results(logs)  # which waits for a pipeline's updates
        for table in model.tables:
            table.flush()
        return logs

    def _score(
        self, feed: Feed, steps: int | None, callbacks: keras.callbacks.CallbackList
    ) -> dict[str, Any]:
        model = self._model
        model.make_test_function()
        model.stop_evaluating = False
        feed.wants_stop = lambda: model.stop_evaluating
        callbacks.on_test_begin()
        model.reset_metrics()
        feed.rewind()
        hooks = callbacks.on_test_batch_begin, callbacks.on_test_batch_end
        logs = self._results(_run(feed, steps, model.test_function, *hooks))
        callbacks.on_test_end(logs)
        return logs

    def _results(self, last_logs: Any) -> dict[str, Any]:
        """The metrics over all replicas, and whatever else the step's own logs have."""
        return plain_logs({**last_logs, **self._model.get_metrics_result()})

    def _callbacks(self, given: SimpleNamespace, **parameters: Any) -> keras.callbacks.CallbackList:
        if isinstance(given.callbacks, keras.callbacks.CallbackList):
            return given.callbacks
        return keras.callbacks.CallbackList(
            own_callbacks(self._model, given.callbacks),
            add_progbar=given.verbose != 0,
            verbose=given.verbose,
            model=self._model,
            **parameters,
        )

    def _build(
        self, feed: Feed | WorkerFeed, compiled: bool = True, optimizer: bool = False
    ) -> None:
        """Variables cannot be made inside a replica. A trace makes them, and runs nothing."""
        model = self._model

        def trace(data: Any) -> None:
            x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
            predictions = model(x, training=False)
            if compiled:
                private_api.build_compiled_parts(model, y, predictions)

        with self._strategy.scope():
            if not private_api.is_fully_built(model, compiled):
                build_by_tracing(trace, feed.element_spec)
            if optimizer and not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)

    def _take_from_chief(self, more: Sequence[keras.Variable] = ()) -> None:
        weights = [weight for weight in self._model.weights if not is_stand_in(weight)]
        self._peers.take_from_chief([*weights, *more])
        if self._peers.rank:
            for table in self._model.tables:
                # It learns of a load, and of the count of steps that it set.
                placed_of(table).describe()

    def _take_averages_from_chief(self) -> None:
        """Each replica keeps its own, such as BatchNormalization's, and the first's are saved."""
        weights = self._model.non_trainable_weights
        self._peers.take_from_chief([weight for weight in weights if not is_stand_in(weight)])


def _run(
    feed: Feed | WorkerFeed,
    steps: int | None,
    function: Callable[[Any], Any],
    before: Callable[[int], None],
    after: Callable[[int, Any], None],
    pending: Callable[[], int] = lambda: 0,
) -> Any:
    """`pending` counts the batches that a pipeline has taken ahead."""
    logs: Any = {}
    feed.begin(steps)
    while feed.has_next() or (pending() and not feed.stops()):
        before(feed.taken - pending())
        logs = function(feed)
        after(feed.taken - pending() - 1, logs)
    feed.end()
    if steps and feed.ran_out:
        warnings.warn(
            f"Your input ran out of data after {feed.taken} of {steps} steps.", stacklevel=2
        )
    return logs
