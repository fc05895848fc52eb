"""tf_ps.Model."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_ps.distribute.batch_shares import examples_in
from tf_ps.layers import copies
from tf_ps.layers.table_layer import table_layers
from tf_ps.ops import private_api, step_context
from tf_ps.ops.guessed_clicks import GuessedClicks
from tf_ps.ops.library import check_backend
from tf_ps.ops.optimizers import scales_loss
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.tracing import build_by_tracing
from tf_ps.table.table import Table
from tf_ps.training import signatures
from tf_ps.training.exporting import export
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.pipelined_model import PipelinedModel

Source = str | float | Callable[[Any, Any, Any], Any] | None


class Model(PipelinedModel):
    """A keras.Model that gives its tables their shows and clicks, and one update for each step.

    Build it from inputs and outputs, or subclass it. A subclass's own `train_step` should call this
    one, or use `tf_ps.step`.

    Args:
        show: Each example's shows; by default 1. The name of an entry of `y` or `x`,
            "sample_weight", a function of `(x, y, sample_weight)`, or one number for all.
        click: Likewise. By default the label, within 0 and 1, if there is one for each example.
        pipeline: Overlaps the steps of `fit`, and splits their batches.
    """

    _show_source: Source
    _click_source: Source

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
        self._inputs_seen: signatures.InputRecord | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(self, private_api.Functional):
            self._inputs_seen = signatures.InputRecord.of(args[0], self._inputs_seen)
        return super().__call__(*args, **kwargs)

    def get_build_config(self) -> Any:
        """With dtypes and raggedness, where Keras keeps shapes alone."""
        if self._inputs_seen is None:
            return super().get_build_config()
        return {"inputs": self._inputs_seen.to_json()}

    def build_from_config(self, config: Any) -> None:
        if not config or "inputs" not in config:
            return super().build_from_config(config)
        record = signatures.InputRecord.from_json(config["inputs"])
        build_by_tracing(functools.partial(self, training=False), record.specs)

    def export(self, filepath: Any, format: str = "tf_saved_model", **kwargs: Any) -> None:
        """Keras' own export would need tf_ps and the table wherever it is loaded."""
        if format != "tf_saved_model":
            raise ValueError(f"A model with tables exports as a SavedModel only, not as {format}.")
        export(self, filepath, input_signature=kwargs.get("input_signature"))

    @property
    def tables(self) -> list[Table]:
        """The tables of this model's layers, by name."""
        tables = dict.fromkeys(layer.table for layer in table_layers(self))
        return sorted(tables, key=lambda table: table.name)

    @functools.wraps(keras.Model.summary)
    def summary(
        self,
        line_length: Any = None,
        positions: Any = None,
        print_fn: Any = None,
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
        if step_context.current() is not None:
            return super().train_step(data)
        step = self._new_step(data, self._loss_scale())
        with step_context.entered(step):
            logs = super().train_step(data)
            if step.loss_scale is not None:
                # The scale falls exactly when the optimiser has skipped the step.
                step.is_finite = self._loss_scale() >= step.loss_scale
        return logs

    def _new_step(self, data: Any, loss_scale: Any) -> step_context.Step:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        with on_cpu():
            click = _choose("click", self._click_source, x, y, weight)
            return step_context.Step(
                show=_choose("show", self._show_source, x, y, weight),
                click=self._click_from_label(y) if click is None else click,
                loss_scale=loss_scale,
                examples=self._examples_for_each_replica(examples_in(x)),
                click_is_guess=click is None,
            )

    def _loss_scale(self) -> Any:
        return self.optimizer.scale_loss(tf.ones([])) if scales_loss(self.optimizer) else None

    def _click_from_label(self, y: Any) -> Any:
        trains_a_table = any(layer.anchor.trainable for layer in table_layers(self))
        # Layers that `build` makes are not there yet.
        return self._guessed_clicks.of(y, warns=trains_a_table or not self.built)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        history = super().fit(*args, **kwargs)
        for table in self.tables:
            table.flush()
        return history

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._sources_config()}

    def _sources_config(self) -> dict[str, Any]:
        sources = {"show": self._show_source, "click": self._click_source}
        return {
            k: keras.saving.serialize_keras_object(v) for k, v in sources.items() if v is not None
        }


@keras.saving.register_keras_serializable("tf_ps")
class Functional(Model, private_api.Functional):
    """What `tf_ps.Model(inputs, outputs)` makes."""


@functools.cache
def _as_functional(cls: type) -> type:
    functional = type(cls.__name__, (cls, private_api.Functional), {"__module__": cls.__module__})
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    return (
        keras.saving.register_keras_serializable(package, name)(functional)
        if package
        else functional
    )


def _choose(what: str, source: Source, x: Any, y: Any, weight: Any) -> Any:
    if not isinstance(source, str):
        return source(x, y, weight) if callable(source) else source
    entries = {} if weight is None else {"sample_weight": weight}
    for part in (x, y):
        entries.update(part if isinstance(part, Mapping) else {})
    if source not in entries:
        raise ValueError(f"`{what}={source!r}` is not in the batch, which has {sorted(entries)}.")
    return entries[source]
