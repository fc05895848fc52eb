"""The part of tf_ps.Model that sends each call the way that its strategy or its job needs."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from tf_ps.cluster.job import current_job
from tf_ps.distribute import replica_steps
from tf_ps.distribute.batch_shares import examples_in
from tf_ps.distribute.coordinated_steps import CoordinatedSteps
from tf_ps.distribute.shared_optimizer import shared_optimizer_of
from tf_ps.layers import copies
from tf_ps.layers.table_state import rewinding
from tf_ps.ops import private_api
from tf_ps.ops.replicas import is_coordinated, workers_of
from tf_ps.ops.tracing import build_by_tracing
from tf_ps.ops.training_pull import sums_its_loss
from tf_ps.training.asynchronous import in_step, shared_if_needed
from tf_ps.training.chief import gets_ready_to_save, own_callbacks
from tf_ps.training.halves import overrides
from tf_ps.training.under_strategy import StrategyLoops

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.ParameterServerStrategy,
)


class ManyWorkers(keras.Model):
    _times_shared = 0
    _weights_were_set = False
    _is_clone = False

    @property
    def _has_strategy(self) -> bool:
        return isinstance(self.distribute_strategy, _STRATEGIES)

    @functools.wraps(keras.Model.compile)
    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        if self._has_strategy:
            if getattr(optimizer, "gradient_accumulation_steps", None):
                raise ValueError(
                    "Keras cannot run `gradient_accumulation_steps` under a strategy. Use a larger "
                    "batch."
                )
            with self.distribute_strategy.scope():  # its variables belong to the strategy too
                return super().compile(optimizer, *args, **kwargs)
        # A new optimiser starts afresh, from the present weights, so it needs a table of its own.
        name = f"{self.name}.tower{self._times_shared or ''}"
        job = current_job()
        # A clone has the name of its original.
        if self._is_clone and job.workers + job.heter_workers > 1:
            name = copies.name_for_copy(name, job.cluster)
        shared = shared_if_needed(self, optimizer, name)
        self._times_shared += shared is not optimizer
        super().compile(shared, *args, **kwargs)
        if (built_in := shared_optimizer_of(self)) is not None:
            built_in._shares.variables_of_model = lambda: self.weights
            built_in._shares.starts_from_own_values = self._weights_were_set

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras leaves a loaded model uncompiled if its class has any `compile` of its own."""
        if overrides(self, "compile"):
            return super().compile_from_config(config)
        self.compile(**keras.saving.deserialize_keras_object(config))
        # One that was shared just now would take the weights from before they are loaded.
        if self.optimizer is not None and self.built and not self._times_shared:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_variables)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_strategy:
            private_api.check_compiled(self, "fit")
            return StrategyLoops(self).fit(_by_name(keras.Model.fit, args, kwargs))
        if current_job()._attendance is None and shared_optimizer_of(self) is None:
            return super().fit(*args, **kwargs)
        given = _by_name(keras.Model.fit, args, kwargs)
        if not isinstance(given.callbacks, keras.callbacks.CallbackList):
            own = own_callbacks(self, given.callbacks)
            given.callbacks = in_step(own) if shared_optimizer_of(self) else own
        return super().fit(**vars(given))

    @functools.wraps(keras.Model.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_strategy:
            private_api.check_compiled(self, "evaluate")
            given = _by_name(keras.Model.evaluate, args, kwargs)
            if given.kwargs:
                raise ValueError(f"Arguments not recognized: {given.kwargs}")
            return StrategyLoops(self).evaluate(given)
        self._fetch_shared_weights()
        return super().evaluate(*args, **kwargs)

    @functools.wraps(keras.Model.predict)
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_strategy:
            return StrategyLoops(self).predict(_by_name(keras.Model.predict, args, kwargs))
        self._fetch_shared_weights()
        return super().predict(*args, **kwargs)

    def _fetch_shared_weights(self) -> None:
        if (optimizer := shared_optimizer_of(self)) is not None and optimizer.built:
            optimizer.pause()

    def _attach_to_shared_weights(self) -> None:
        """A worker that scores before it has trained would do so with a tower of random weights."""
        optimizer = shared_optimizer_of(self)
        if optimizer is None or optimizer.built or not optimizer._has_weights_to_fetch():
            return
        if not self.built:
            raise ValueError(
                f"The tower of '{self.name}' is on the servers, and this worker has no weights yet "
                "to fetch it into. Call the model on a batch first."
            )
        self.optimizer.build(self.trainable_variables)
        optimizer.pause()

    def make_test_function(self, force: bool = False) -> Any:
        self._attach_to_shared_weights()
        return super().make_test_function(force)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Variables that the step's own trace makes would have no values yet to share."""
        if shared_optimizer_of(self) is not None and not private_api.is_fully_built(self):
            specs = private_api.specs_of_batches(iterator, data_batch)
            x = keras.utils.unpack_x_y_sample_weight(specs)[0]
            build_by_tracing(functools.partial(self.__call__, training=False), x)
        super()._maybe_symbolic_build(iterator, data_batch)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        if not self._has_strategy:
            return super()._make_function(step_function)
        if is_coordinated(self.distribute_strategy) and step_function == self.train_step:
            return CoordinatedSteps(self, step_function)
        return replica_steps.make_function(self, step_function)

    def make_predict_function(self, force: bool = False) -> None:
        if not self._has_strategy:
            self._attach_to_shared_weights()
            super().make_predict_function(force)
        elif force or self.predict_function is None:  # type: ignore[has-type]
            self.predict_function = replica_steps.make_predict_function(self)

    def _examples_for_each_replica(self, own: Any) -> Any:
        examples = replica_steps.examples_of_all_replicas()
        replicas = self.distribute_strategy.num_replicas_in_sync
        return own if examples is None or replicas == 1 else examples / replicas

    def _compute_loss(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras gives each replica's mean the same weight, however many examples it has."""
        loss = super()._compute_loss(x, *args, **kwargs)
        if self.distribute_strategy.num_replicas_in_sync == 1 or sums_its_loss(self):
            return loss
        if replica_steps.examples_of_all_replicas() is None:
            return loss
        own = tf.cast(examples_in(x), tf.float32)
        weight = tf.math.divide_no_nan(own, self._examples_for_each_replica(own))

        @tf.custom_gradient
        def weighted(value: tf.Tensor) -> Any:
            """Only backward: the logs weigh each replica's loss already."""
            nothing_if_empty = tf.where(own > 0, value, tf.zeros_like(value))
            return nothing_if_empty, lambda gradient: gradient * tf.cast(weight, gradient.dtype)

        return weighted(loss)

    def _as_one_of_many(self) -> Any:
        workers = workers_of(self.distribute_strategy)
        return rewinding(workers.rank == 0) if workers.size > 1 else nullcontext()

    def get_weights(self) -> Any:
        with self._as_one_of_many():
            return super().get_weights()

    def set_weights(self, weights: Any) -> None:
        with self._as_one_of_many():
            super().set_weights(weights)
        self._share_weights_just_set()

    @functools.wraps(keras.Model.load_weights)
    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        with self._as_one_of_many():
            super().load_weights(*args, **kwargs)
        self._share_weights_just_set()

    def _share_weights_just_set(self) -> None:
        self._weights_were_set, job = True, current_job()
        if (optimizer := shared_optimizer_of(self)) is None:
            return
        optimizer._shares.starts_from_own_values = True
        if optimizer.built:
            optimizer.overwrite() if job._leads and not job._joins_others else optimizer.pull()

    @functools.wraps(keras.Model.save)
    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            super().save(filepath, *args, **kwargs) if gets_ready_to_save(self, filepath) else None
        )

    @functools.wraps(keras.Model.save_weights)
    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            super().save_weights(filepath, *args, **kwargs)
            if gets_ready_to_save(self, filepath)
            else None
        )


def _by_name(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SimpleNamespace:
    bound = inspect.signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**{k: v for k, v in bound.arguments.items() if k != "self"})
