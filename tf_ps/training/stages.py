"""A SplitModel's step as functions that can run apart: dedup, pull, front, tower, back, metrics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.ops import meters, private_api, pulling, step_context
from tf_ps.ops.optimizers import scales_loss
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.pushing import is_finite
from tf_ps.ops.tracing import build_by_tracing, op_types_in
from tf_ps.training import halves, micro_batches
from tf_ps.training.crossing import Crossing, copied
from tf_ps.training.early_pulls import EarlyPulls, PullStages
from tf_ps.training.halves import Batch, Gradients
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.tracing import Continuation, specs_of, trace


class Embedded(NamedTuple):
    """What the front gives."""

    crossing: Crossing
    batch: Batch  # without `x`, unless the model's own loss or metrics take it
    saved: list[tf.Tensor]  # for the backward pass


class Feedback(NamedTuple):
    """What the back needs from the tower."""

    d_crossing: list[tf.Tensor]
    loss_scale: Any
    is_finite: Any


class Trained(NamedTuple):
    """What the tower gives."""

    feedback: Feedback | None
    predictions: Crossing | None
    loss: tf.Tensor
    logs: Any = None  # unless the metrics are left to the CPU


class TowerStage:
    """Forward, loss, backward and update. Its results are on the CPU."""

    def __init__(self, model: keras.Model, options: Pipeline, device: str) -> None:
        self._model, self._options, self._device = model, options, device

    def __call__(
        self,
        crossing: Crossing,
        batch: Batch,
        backward: Callable[[Gradients], Gradients] | None = None,
    ) -> Trained:
        """With `backward`, the weights in `embed` take part in the update."""
        model, options = self._model, self._options
        with tf.device(self._device):
            scale = model._loss_scale()
            with step_context.entered(step_context.Step(None, None, scale, None)):
                if options._splits:
                    passed = micro_batches.tower_pass(model, crossing, batch, options)
                else:
                    passed = halves.tower_pass(model, crossing, batch)
                pairs = zip(passed.d_crossing, crossing.floats(), strict=True)
                d_crossing = [tf.zeros_like(value) if d is None else d for d, value in pairs]
                if backward is not None:
                    halves.finish(model, passed, backward(passed.d_crossing))
                else:
                    halves.update(model, passed.d_weights, [_alarm(d) for d in d_crossing])
            # The scale falls exactly when the optimiser has skipped the step.
            finite = None if scale is None else model._loss_scale() >= scale
            logs = None
            if not options.metrics_on_cpu:
                logs = halves.measure(model, batch, passed.predictions, passed.loss)
        wanted = options.metrics_on_cpu or options.after_step
        predictions = Crossing.of(passed.predictions) if wanted else None
        with on_cpu():
            trained = copied(Trained(Feedback(d_crossing, scale, finite), predictions, passed.loss))
        return trained._replace(logs=logs)


def _alarm(gradient: tf.Tensor) -> tf.Tensor:
    return tf.where(is_finite(tf.cast(gradient, tf.float32)), 0.0, float("nan"))


def build(model: keras.Model, x: Any, device: str) -> None:
    """Makes the variables of the model and the optimiser, from the specs of its input."""

    def call(x: Any) -> None:
        with tf.device(device):
            model(x, training=True)

    if not private_api.is_fully_built(model):
        build_by_tracing(call, x)
    with tf.device(device):
        halves.build_optimizer(model)


def weights_in_embed(model: keras.Model) -> list[Any]:
    own = {id(weight) for weight in model.embed.trainable_weights}
    pairs = zip(model.trainable_weights, halves.are_anchors(model), strict=True)
    return [weight for weight, is_anchor in pairs if id(weight) in own and not is_anchor]


class Stages:
    """The functions for batches that fit `specs`.

    Attributes:
        pulls: The pulls that run as stages of their own, or None. At depth 0 that gains nothing.
        front: From a batch and the outputs of those to `Embedded`.
        tower: From that to `Trained`.
        back: From the saved tensors and the `Feedback`. It is None if `embed` has weights of its
            own: one update needs their gradients too, so the tower's function then does it all.
        measure: From the `Batch`, the predictions and the loss to the logs, or None.
    """

    def __init__(
        self, model: keras.Model, options: Pipeline, device: str, specs: Any, remote: bool
    ) -> None:
        build(model, keras.utils.unpack_x_y_sample_weight(specs)[0], device)
        self._model, self._tower = model, TowerStage(model, options, device)
        self._is_whole = bool(weights_in_embed(model))
        self._rests: dict[Any, Continuation] = {}
        self.pulls = None
        if options.depth:
            pulls = EarlyPulls(self._embed, specs, model.tables)
            self.pulls = PullStages(pulls, specs) if any(pulls.requests) else None
        self.front = trace(self._front, specs, self.pulls.specs if self.pulls else [])
        rest = self._rests[self.front.graph]
        embedded = specs_of(self.front.structured_outputs)
        self.back = self.measure = None
        if self._is_whole:
            self.tower = trace(lambda e: rest(e.saved, e.crossing, e.batch), embedded)
        else:
            self.tower = trace(lambda e: self._tower(e.crossing, e.batch), embedded)
            self.back = trace(rest, embedded.saved, *rest.specs)
        if options.metrics_on_cpu:
            trained = specs_of(self.tower.structured_outputs)
            measure = self._measure_all if remote else self._measure
            self.measure = trace(measure, embedded.batch, trained.predictions, trained.loss)

    def _embed(self, data: Any) -> tuple[step_context.Step, Crossing, Callable[..., Gradients]]:
        model = self._model
        # The scale is not known until the tower has run.
        step = model._new_step(data, tf.ones([]) if scales_loss(model.optimizer) else None)
        with step_context.within(step):
            return step, *halves.embed(model, Batch.of(data).x, persistent=self._is_whole)

    def _front(self, data: Any, pulled: Any) -> Embedded:
        model, batch = self._model, Batch.of(data)
        is_scaled = scales_loss(model.optimizer)
        with pulling.made_early(self.pulls.requests if self.pulls else [], pulled):
            step, crossing, backward = self._embed(data)
        crossed = meters.bytes_in(crossing.outputs)
        meters.add(batches=1, examples=batch.examples, crossing_bytes=crossed)
        if not any(halves.overrides(model, name) for name in ("compute_loss", "compute_metrics")):
            batch = batch._replace(x=None)

        def push(feedback: Feedback) -> None:
            if is_scaled:
                _check_none_has_pushed()
                step.loss_scale, step.is_finite = feedback.loss_scale, feedback.is_finite
            with on_cpu():
                step.push()

        def back(feedback: Feedback) -> None:
            with step_context.within(step):
                backward(feedback.d_crossing)
            push(feedback)

        def whole(crossing: Crossing, batch: Batch) -> Trained:
            def within_step(d_crossing: Gradients) -> Gradients:
                with step_context.within(step):
                    return backward(d_crossing)

            step.recorded.clear()  # this is traced twice if it makes the metrics' variables
            trained = self._tower(crossing, batch, within_step)
            assert trained.feedback
            push(trained.feedback)
            return trained._replace(feedback=None)

        if self._is_whole:
            rest = Continuation(whole, *specs_of((crossing, batch)))
        else:
            scale = (tf.ones([]), tf.constant(True)) if is_scaled else (None, None)
            rest = Continuation(back, specs_of(Feedback(crossing.floats(), *scale)))
        # By graph: a function that makes variables is traced twice.
        self._rests[private_api.trace()] = rest
        with on_cpu():
            return Embedded(crossing, copied(batch), copied(rest.saved))

    def _measure(self, batch: Batch, predictions: Crossing, loss: tf.Tensor) -> Any:
        with on_cpu():
            return halves.measure(self._model, batch, predictions.unpack(), loss)

    def _measure_all(self, batch: Batch, predictions: Crossing, loss: tf.Tensor) -> Any:
        """Also the metrics that computing the loss updates, which the other process did."""
        with on_cpu(), private_api.as_outermost(self._model):
            self._model.add_loss(loss)  # there may be no other
            outputs = predictions.unpack()
            private_api.training_loss(self._model, batch.x, batch.y, outputs, batch.weight)
        return self._measure(batch, predictions, loss)


def _check_none_has_pushed() -> None:
    if "TfPsPush" in op_types_in(private_api.trace()):
        raise ValueError(
            "A table's layer inside tf.cond or a nested tf.function cannot learn the loss scale in "
            "a pipeline. Call it directly, or train without loss scaling or without the pipeline."
        )
