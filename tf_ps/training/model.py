"""tf_ps.Model."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.compat.direct_calls import DirectCalls
from tf_ps.distribute.asynchronous.shared_optimizer import shared_optimizer_of, shared_state_of
from tf_ps.distribute.chief import gets_ready_to_save, own_callbacks
from tf_ps.distribute.sync.batch_shares import examples_in
from tf_ps.graph.placement import on_cpu
from tf_ps.graph.replicas import workers_of
from tf_ps.graph.tracing import build_by_tracing
from tf_ps.jobs.job import current_job
from tf_ps.layers import copies
from tf_ps.layers.table_layer import table_layers, tables_of
from tf_ps.layers.table_state import rewinding
from tf_ps.ops.library import check_backend
from tf_ps.ops.step import step_context
from tf_ps.ops.step.guessed_clicks import GuessedClicks
from tf_ps.ops.step.optimizers import scales_loss
from tf_ps.ops.step.training_pull import sums_its_loss
from tf_ps.serving import signatures
from tf_ps.serving.exporting import export
from tf_ps.table.table import Table
from tf_ps.training import asynchronous, xla
from tf_ps.training.executors import heter_worker, replicas
from tf_ps.training.executors.driver import Driver, settle
from tf_ps.training.hooks import Hook, Hooks, remembered
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.split import GraphSplit, Split, overrides, stops_at_the_split
from tf_ps.training.step import TrainingStep
from tf_ps.training.strategy_loops import StrategyLoops
from tf_ps.training.train_function import check_heterogeneous, make_train_function

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.ParameterServerStrategy,
)

Source = str | float | Callable[[Any, Any, Any], Any] | None


class Model(keras.Model):
    """A `keras.Model` that gives its tables their shows and clicks, and one update for each step.

    Build it from inputs and outputs, or subclass it. Built from inputs and outputs, it finds its
    own split: all its lookups share one request, and `jit_compile=True` compiles the rest. A
    subclass's own `train_step` should call this one, or use `tf_ps.step`. `compile`, `fit`,
    `evaluate`, `predict` and `save` take what Keras' do.

    Args:
        show: Each example's shows; by default 1. The name of an entry of `y` or `x`,
            "sample_weight", a function of `(x, y, sample_weight)`, or one number for all.
        click: Each example's clicks, given in the same way. By default the label, clipped to the
            range from 0 to 1, if there is one for each example.
        pipeline: Overlaps the steps of `fit`, and splits their batches.

    Raises:
        TypeError: `pipeline` is not a `Pipeline`.

    Examples:
        >>> table, ids = tf_ps.Table("ads", dim=4), keras.Input((), dtype="int64")
        >>> vectors = tf_ps.layers.SparseEmbedding(table)(ids)
        >>> model = tf_ps.Model(ids, keras.layers.Dense(1, "sigmoid")(vectors))
        >>> model.compile("adam", "binary_crossentropy")
        >>> history = model.fit(np.array([7, 7, 9]), np.array([1, 0, 1]), verbose=0)
        >>> table.stats()["show"], table.stats()["click"]
        (3.0, 2.0)
    """

    _show_source: Source
    _click_source: Source
    _pipeline: Pipeline | None = None
    _compiles_dense_part = _weights_were_set = False
    _times_shared = 0
    train_function: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> "Model":
        if cls is Model and private_api.functional_init_arguments(args, kwargs):
            return Functional.__new__(Functional, *args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        *args: Any,
        show: Source = None,
        click: Source = None,
        pipeline: Pipeline | None = None,
        **kwargs: Any,
    ) -> None:
        check_backend()
        # Keras clones a functional model from its inputs and outputs alone.
        original = private_api.model_being_cloned()
        if isinstance(original, Model) and original.name == kwargs.get("name"):
            show = original._show_source if show is None else show
            click = original._click_source if click is None else click
        is_graph = isinstance(self, private_api.Functional)
        if private_api.functional_init_arguments(args, kwargs) and not is_graph:
            # Keras would instead rewrite the bases of this class, for every other model too.
            own_class: Any = type(self)
            self.__class__ = _as_functional(own_class)
        super().__init__(*args, **kwargs)
        self._show_source, self._click_source = (
            keras.saving.deserialize_keras_object(s) if isinstance(s, dict) else s
            for s in (show, click)
        )
        self._use_pipeline(pipeline)
        self._guessed_clicks = GuessedClicks(self.name)
        self._is_clone = copies.is_making_a_clone()
        # Also here: Keras looks for the flag before a model's `build` has made its layers.
        self.supports_jit = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(self, private_api.Functional):
            signatures.note_inputs(self, args[0])
        return super().__call__(*args, **kwargs)

    def get_build_config(self) -> Any:
        """With dtypes and raggedness, where Keras keeps shapes alone."""
        if (record := signatures.inputs_seen(self)) is None:
            return super().get_build_config()
        return {"inputs": record.to_json()}

    def build_from_config(self, config: Any) -> None:
        if not config or "inputs" not in config:
            return super().build_from_config(config)
        record = signatures.InputRecord.from_json(config["inputs"])
        build_by_tracing(functools.partial(self, training=False), record.specs)

    def export(self, filepath: Any, format: str = "tf_saved_model", **kwargs: Any) -> None:
        """Calls `tf_ps.export`. Keras' own export would need tf_ps and the table to be loaded.

        Args:
            filepath: The folder to write.
            format: Only "tf_saved_model".
            **kwargs: `input_signature`, as for `tf_ps.export`. Others are ignored.

        Raises:
            ValueError: Another format is asked for.
        """
        if format != "tf_saved_model":
            raise ValueError(f"A model with tables exports as a SavedModel only, not as {format}.")
        export(self, filepath, input_signature=kwargs.get("input_signature"))

    @property
    def tables(self) -> list[Table]:
        """The tables of this model's layers, by name."""
        return sorted(tables_of(self), key=lambda table: table.name)

    @property
    def pipeline(self) -> Pipeline | None:
        """Set it at any time between fits. It is not saved with the model."""
        return self.__dict__.get("pipeline", self._pipeline)

    @pipeline.setter
    def pipeline(self, value: Pipeline | None) -> None:
        is_subclass = not type(self).__module__.startswith("tf_ps.")
        if is_subclass and not isinstance(value, Pipeline | None):
            self.__dict__["pipeline"] = value  # its own attribute, such as a keras.layers.Pipeline
        else:
            self.__dict__.pop("pipeline", None)
            self._use_pipeline(value)

    def _use_pipeline(self, options: Pipeline | None) -> None:
        if options is not None and not isinstance(options, Pipeline):
            raise TypeError(f"`pipeline` must be a tf_ps.Pipeline or None, but is {options!r}.")
        if options != self._pipeline:
            self._pipeline, self.train_function = options, None

    @property
    def jit_compile(self) -> bool:
        """Always False, or Keras would compile the lookups too. True compiles the dense part."""
        return False

    @jit_compile.setter
    def jit_compile(self, wanted: bool) -> None:
        self._compiles_dense_part = bool(wanted) and xla.can_compile(self._split())

    @property
    def _has_strategy(self) -> bool:
        return isinstance(self.distribute_strategy, _STRATEGIES)

    def _split(self) -> Split | None:
        """None unless all its lookups are known before the step."""
        graph = GraphSplit.of(self) if isinstance(self, _Graph) else None
        return graph.as_split() if graph else None

    @functools.wraps(keras.Model.summary)
    def summary(
        self,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable[..., object] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().summary(line_length, positions, print_fn, *args, **kwargs)
        for table in self.tables:
            rows, width = len(table), table.dim + table.wide
            (print_fn or private_api.print_msg)(
                f" Table '{table.name}', not in these totals: {rows * width:,} params "
                f"({rows:,} rows of {width})"
            )

    def train_step(self, data: Any) -> Any:
        if split := self._split():
            return TrainingStep(self, split, self._pipeline or Pipeline(0), Hooks(self))(data)
        if step_context.current() is not None:
            return self._keras_step(data)
        with step_context.entered(step := self._new_step(data, self._loss_scale())):
            logs = self._keras_step(data)
            if (scale := self._loss_scale()) is not None and step.loss_scale is not None:
                # The scale falls exactly when the optimiser has skipped the step.
                step.is_finite = scale >= step.loss_scale
        return logs

    def _keras_step(self, data: Any) -> Any:
        return super().train_step(data)

    def _new_step(
        self, data: Any, loss_scale: tf.Tensor | None, of_all: tf.Tensor | int | None = None
    ) -> step_context.Step:
        """`of_all` is the number of examples of all replicas, outside their own context."""
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        count = self.distribute_strategy.num_replicas_in_sync
        of_all = sizes[1] if (sizes := replicas.batch_sizes()) else of_all
        with on_cpu():
            click = _choose("click", self._click_source, x, y, weight)
            return step_context.Step(
                show=_choose("show", self._show_source, x, y, weight),
                click=self._click_from_label(y) if click is None else click,
                loss_scale=loss_scale,
                examples=examples_in(x) if of_all is None or count == 1 else of_all / count,
                click_is_guess=click is None,
            )

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = super()._compute_loss(*args, **kwargs)
        return loss if sums_its_loss(self) else replicas.weighted_by_share(loss)

    def _loss_scale(self) -> tf.Tensor | None:
        return self.optimizer.scale_loss(tf.ones([])) if scales_loss(self.optimizer) else None

    def _click_from_label(self, y: Any) -> Any:
        trains_a_table = any(layer.anchor.trainable for layer in table_layers(self))
        # Layers that `build` makes are not there yet.
        return self._guessed_clicks.of(y, warns=trains_a_table or not self.built)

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
        name, job = f"{self.name}.tower{self._times_shared or ''}", current_job()
        if self._is_clone and job.workers + job.heter_workers > 1:  # it has its original's name
            name = copies.name_for_copy(name, job.cluster)
        shared = asynchronous.shared_if_needed(self, optimizer, name)
        self._times_shared += shared is not optimizer
        super().compile(shared, *args, **kwargs)
        if (built_in := shared_optimizer_of(self)) is not None:
            shared_state_of(built_in).variables_of_model = lambda: self.weights
            shared_state_of(built_in).starts_from_own_values = self._weights_were_set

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
        private_api.check_compiled(self, "fit")
        if (job := current_job()).role == "heter":
            check_heterogeneous(self)
            return heter_worker.serve(self, self._pipeline or Pipeline(), job)
        given = _by_name(keras.Model.fit, args, kwargs)
        is_listed = isinstance(given.callbacks, keras.callbacks.CallbackList)
        callbacks = given.callbacks.callbacks if is_listed else own_callbacks(self, given.callbacks)
        hooks = [callback for callback in callbacks if isinstance(callback, Hook)]
        with ExitStack() as stack:
            function = self.make_train_function()
            if hooks:
                stack.callback(self._restore_train_function, function)
                make = functools.partial(make_train_function, self, hooks)
                function = self.train_function = remembered(self, function, hooks, make)
                stack.enter_context(function.hooks.explaining())
            if shared_optimizer_of(self):
                callbacks = asynchronous.in_step(callbacks)
            if isinstance(function, Driver):
                if is_listed:
                    raise TypeError("With a pipeline, `callbacks` must be a plain list.")
                callbacks = [stack.enter_context(function.fitting()), *callbacks]
            if is_listed:
                stack.enter_context(asynchronous.listed(given.callbacks, callbacks, self))
            else:
                given.callbacks = callbacks
            loops = StrategyLoops(self) if self._has_strategy else None
            history = loops.fit(given) if loops else super().fit(**vars(given))
        for table in self.tables:
            table.flush()
        return history

    def _restore_train_function(self, plain: Any) -> None:
        if getattr(getattr(self.train_function, "hooks", None), "all", None):  # else compiled anew
            self.train_function = plain

    @functools.wraps(keras.Model.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_strategy:
            private_api.check_compiled(self, "evaluate")
            given = _by_name(keras.Model.evaluate, args, kwargs)
            if given.kwargs:
                raise ValueError(f"Arguments not recognized: {given.kwargs}")
            return StrategyLoops(self).evaluate(given)
        asynchronous.fetch_weights(self)
        return super().evaluate(*args, **kwargs)

    @functools.wraps(keras.Model.predict)
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_strategy:
            return StrategyLoops(self).predict(_by_name(keras.Model.predict, args, kwargs))
        asynchronous.fetch_weights(self)
        return super().predict(*args, **kwargs)

    def make_train_function(self, force: bool = False) -> Any:
        if force or self.train_function is None:
            self.train_function = make_train_function(self)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        settle(self, weights=True)
        asynchronous.attach_to_weights(self)
        return super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> None:
        settle(self, weights=True)
        if not self._has_strategy:
            asynchronous.attach_to_weights(self)
            super().make_predict_function(force)
        elif force or self.predict_function is None:  # type: ignore[has-type]
            self.predict_function = replicas.make_predict_function(self)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        if self._has_strategy:
            return replicas.make_function(self, step_function)
        of_keras = super()._make_function(step_function)
        return of_keras if self.run_eagerly else DirectCalls(self, step_function, of_keras)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Variables that the step's own trace makes would have no values to share or to compile."""
        needs_values = self._compiles_dense_part or shared_optimizer_of(self) is not None
        if needs_values and not private_api.is_fully_built(self):
            specs = private_api.specs_of_batches(iterator, data_batch)
            x = keras.utils.unpack_x_y_sample_weight(specs)[0]
            build_by_tracing(functools.partial(self.__call__, training=False), x)
        super()._maybe_symbolic_build(iterator, data_batch)

    def get_metrics_result(self) -> Any:
        settle(self)
        return super().get_metrics_result()

    def reset_metrics(self) -> None:
        settle(self)
        super().reset_metrics()

    def _as_one_of_many(self) -> AbstractContextManager[None]:
        workers = workers_of(self.distribute_strategy)
        return rewinding(workers.rank == 0) if workers.size > 1 else nullcontext()

    def get_weights(self) -> Any:
        settle(self, weights=True)
        with self._as_one_of_many():
            return super().get_weights()

    def set_weights(self, weights: Any) -> None:
        settle(self, weights=True, to_write=True)
        with self._as_one_of_many():
            super().set_weights(weights)
        self._weights_were_set = True
        asynchronous.share_weights(self)

    @functools.wraps(keras.Model.load_weights)
    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        with self._as_one_of_many():
            super().load_weights(*args, **kwargs)
        self._weights_were_set = True
        asynchronous.share_weights(self)

    def save_own_variables(self, store: Any) -> None:
        settle(self, weights=True)
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        settle(self, weights=True, to_write=True)
        super().load_own_variables(store)

    @functools.wraps(keras.Model.save)
    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = gets_ready_to_save(self, filepath)
        return super().save(filepath, *args, **kwargs) if is_ours else None

    @functools.wraps(keras.Model.save_weights)
    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = gets_ready_to_save(self, filepath)
        return super().save_weights(filepath, *args, **kwargs) if is_ours else None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._sources_config()}

    def _sources_config(self) -> dict[str, Any]:
        sources = {"show": self._show_source, "click": self._click_source}
        return {
            k: keras.saving.serialize_keras_object(v) for k, v in sources.items() if v is not None
        }


class _Graph(private_api.Functional):
    """A functional model whose layers over tables share one lookup."""

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: Any = None, mask: Any = None, **kwargs: Any) -> Any:
        has_more = kwargs or any(each is not None for each in keras.tree.flatten(mask))
        if has_more or (graph := GraphSplit.of(self)) is None:
            return super().call(inputs, training=training, mask=mask, **kwargs)
        activations = graph.sparse(inputs, training)
        return activations if stops_at_the_split(self) else graph.dense(activations, training)


@keras.saving.register_keras_serializable("tf_ps")
class Functional(Model, _Graph):
    """What `tf_ps.Model(inputs, outputs)` makes."""


@functools.cache
def _as_functional(cls: type) -> type:
    functional = type(cls.__name__, (cls, _Graph), {"__module__": cls.__module__})
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    return (
        keras.saving.register_keras_serializable(package, name)(functional)
        if package
        else functional
    )


def _by_name(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SimpleNamespace:
    bound = inspect.signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**{k: v for k, v in bound.arguments.items() if k != "self"})


def _choose(what: str, source: Source, x: Any, y: Any, weight: Any) -> Any:
    if not isinstance(source, str):
        return source(x, y, weight) if callable(source) else source
    entries = {} if weight is None else {"sample_weight": weight}
    for part in (x, y):
        entries.update(part if isinstance(part, Mapping) else {})
    if source not in entries:
        raise ValueError(f"`{what}={source!r}` is not in the batch, which has {sorted(entries)}.")
    return entries[source]


def has_strategy(model: keras.Model) -> bool:
    """It is a tf_ps.Model whose steps run on the replicas or the workers of a strategy."""
    return isinstance(model, Model) and model._has_strategy


def split_of(model: keras.Model) -> Split | None:
    return model._split() if isinstance(model, Model) else None
