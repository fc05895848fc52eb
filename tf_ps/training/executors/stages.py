"""The training step as functions that can run apart, in threads of their own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.distribute.sync.feed import Shares
from tf_ps.graph.placement import on, on_cpu
from tf_ps.graph.tracing import build_by_tracing, op_types_in
from tf_ps.layers.table_layer import dense_variables
from tf_ps.ops import meters
from tf_ps.ops.step import step_context
from tf_ps.ops.step.optimizers import scales_loss
from tf_ps.training.activations import copied
from tf_ps.training.batch import Batch, Gradients
from tf_ps.training.executors.tracing import Continuation, specs_of, trace
from tf_ps.training.split import Split, overrides
from tf_ps.training.step import Context, Feedback, Looked, Result, TrainingStep, build_optimizer

# Calls a function on each replica's argument. It also takes their sizes, and the whole batch's.
OnEach = Callable[[Callable[[Any], Any], Sequence[Any], Sequence[Any], Any], Sequence[Any]]


class Front(NamedTuple):
    """What the lookup stage gives."""

    parts: list[Looked]  # one for each replica of this process
    examples: tf.Tensor  # of all replicas
    saved: list[tf.Tensor]  # for the backward pass


class Trained(NamedTuple):
    """What the dense stage gives."""

    results: list[Result]
    logs: Any = None  # unless the metrics are left to a stage of their own


class Stages:
    """The functions for batches that fit `specs`.

    Attributes:
        lookup: From `Shares` to `Front`.
        dense: From that to `Trained`.
        update: From the saved tensors and each replica's `Feedback`. It is None if the sparse part
            has weights of its own: one step of the optimiser needs their gradients too, so `dense`
            then does it all.
        measure: From a `Batch` and its `Result` to the logs, or None if `dense` does that.
    """

    def __init__(
        self, step: TrainingStep, device: str | None, on_each: OnEach, specs: Shares, remote: bool
    ) -> None:
        model = step.model
        build(model, keras.utils.unpack_x_y_sample_weight(specs.parts[0])[0], device)
        self._step, self._device, self._on_each = step, device, on_each
        self._measures_apart = remote or (step.options.metrics_on_cpu and not model._has_strategy)
        self._rests: dict[Any, Continuation] = {}
        self._is_remote, self._is_whole = remote, bool(trainable_in_sparse_part(step.split))
        self._without_gradient: set[int] = set()  # places among the activations' floats
        with step.hooks.installed(), model.distribute_strategy.scope():
            # The backward pass is traced before these two are known, so repeat until they settle.
            assumed = None
            while assumed != (known := (self._is_whole, self._without_gradient)):
                assumed = known
                self._trace_forward(specs)
            rest, front = self._rests[self.lookup.graph], specs_of(self.lookup.structured_outputs)
            self.update = None if self._is_whole else trace(rest, front.saved, *rest.specs)
            self.measure = None
            if self._measures_apart:
                (result,) = specs_of(self.dense.structured_outputs).results
                measure = self._measure_all if remote else self._measure
                self.measure = trace(measure, front.parts[0].batch, result)

    def _trace_forward(self, specs: Shares) -> None:
        is_whole = self._is_whole
        self.lookup = trace(self._lookup, specs)
        rest, front = self._rests[self.lookup.graph], specs_of(self.lookup.structured_outputs)
        if is_whole:
            self.dense = trace(lambda f: rest(f.saved, f.parts, f.examples), front)
        else:
            self.dense = trace(lambda f: self._dense(f.parts, f.examples), front)
            gradients = self.dense.structured_outputs.results[0].feedback.gradients
            self._without_gradient = {i for i, one in enumerate(gradients) if one is None}

    def _lookup(self, shares: Shares) -> Front:
        step, model = self._step, self._step.model
        is_scaled, is_whole, contexts = scales_loss(model.optimizer), self._is_whole, []
        parts: list[Looked] = []
        for data in shares.parts:
            # The scale is not known until the dense step has run.
            own = model._new_step(data, tf.ones([]) if is_scaled else None, shares.examples)
            own.is_ahead = step.options.depth > 0
            looked, context = step.lookup(data, own, persistent=is_whole)
            if not is_whole and (weights := context.dense_weights_read()):
                self._become_whole(weights[0])
            size = meters.bytes_in(looked.activations.outputs)
            meters.add(
                batches=int(not parts), examples=looked.batch.examples, activation_bytes=size
            )
            uses_x = any(overrides(model, name) for name in ("compute_loss", "compute_metrics"))
            if not uses_x and not step.hooks.plan.watched:
                looked = looked._replace(batch=looked.batch._replace(x=None))
            parts.append(looked)
            contexts.append(context)

        def update(feedbacks: list[Feedback]) -> None:
            for context, feedback in zip(contexts, feedbacks, strict=True):
                context.backward(feedback.gradients)
            self._update(contexts, feedbacks)

        def whole(given: list[Looked], examples: tf.Tensor) -> Trained:
            (context,) = contexts
            context.step.recorded.clear()  # this is traced twice if it makes the metrics' variables
            trained = self._dense(given, examples, context.backward)
            self._update(contexts, [trained.results[0].feedback])
            return trained

        if is_whole:
            rest = Continuation(whole, *specs_of((parts, shares.examples)))
        else:
            scale = (tf.ones([]), tf.constant(True)) if is_scaled else (None, None)
            flowing = [
                [None if i in self._without_gradient else one for i, one in enumerate(c.floats)]
                for c in contexts
            ]
            rest = Continuation(update, specs_of([Feedback(each, *scale) for each in flowing]))
        # By graph: a function that makes variables is traced twice.
        self._rests[private_api.trace()] = rest
        with on_cpu():
            parts = [looked._replace(batch=copied(looked.batch)) for looked in parts]
            return Front(parts, tf.identity(shares.examples), copied(rest.saved))

    def _become_whole(self, weight: keras.Variable) -> None:
        if self._is_remote or self._step.model.distribute_strategy.num_replicas_in_sync > 1:
            raise ValueError(
                f"The sparse part uses '{weight.path}', which belongs to none of its layers. With "
                "replicas or a heterogeneous worker, that cannot be trained in a pipeline."
            )
        self._is_whole = True

    def _dense(
        self,
        parts: list[Looked],
        examples: tf.Tensor,
        backward: Callable[[Gradients], Gradients] | None = None,
    ) -> Trained:
        def on_one(looked: Looked) -> tuple[Result, Any]:
            return dense_stage(self._step, self._device, looked, backward, self._measures_apart)

        outcomes = self._on_each(on_one, parts, [part.batch.examples for part in parts], examples)
        return Trained([result for result, _ in outcomes], outcomes[0][1])

    def _update(self, contexts: list[Context], feedbacks: list[Feedback]) -> None:
        if feedbacks[0].loss_scale is not None and "TfPsPush" in op_types_in(private_api.trace()):
            raise ValueError(
                "A table's layer inside tf.cond or a nested tf.function cannot learn the loss "
                "scale in a pipeline. Call it directly, or train without loss scaling or the "
                "pipeline."
            )
        self._step.update(contexts, feedbacks)

    def _measure(self, batch: Batch, result: Result) -> Any:
        with on_cpu():
            return self._step.measure(batch, result)

    def _measure_all(self, batch: Batch, result: Result) -> Any:
        """Also the metrics that computing the loss updates, which the other process did."""
        model = self._step.model
        with on_cpu(), private_api.as_outermost(model):
            keras.Layer.add_loss(model, result.loss)  # there may be no other
            outputs = result.predictions.unpack()
            private_api.training_loss(model, batch.x, batch.y, outputs, batch.loss_weight)
        return self._measure(batch, result)


def dense_stage(
    step: TrainingStep,
    device: str | None,
    looked: Looked,
    backward: Callable[[Gradients], Gradients] | None = None,
    measures_apart: bool = True,
) -> tuple[Result, Any]:
    """The dense step in a graph of its own. Gives its result on the CPU, and any logs."""
    with on(device):
        own = step_context.Step(None, None, step.model._loss_scale(), None)
        with step_context.entered(own):
            result = step.dense(looked, backward)
        logs = None if measures_apart else step.measure(looked.batch, result)
    if not (measures_apart or step.options.after_step):
        result = result._replace(predictions=None, watched={})  # type: ignore[arg-type]
    with on_cpu():
        return copied(result), logs


def build(model: keras.Model, x: Any, device: str | None) -> None:
    """Makes the variables of the model and the optimiser, from the specs of its input."""

    def call(x: Any) -> None:
        with on(device):
            model(x, training=True)

    if not private_api.is_fully_built(model):
        build_by_tracing(call, x)
    with on(device):
        build_optimizer(model)


def trainable_in_sparse_part(split: Split) -> list[keras.Variable]:
    variables = [each for layer in split.sparse_layers for each in dense_variables(layer)]
    return [each for each in variables if each.trainable]
