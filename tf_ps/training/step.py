"""The training step: `lookup`, `dense` and `update`, with plain tensors between them.

A tape puts its backward ops on the device of whoever asks for the gradient, wherever the forward
ops were. So the sparse part and the dense part each have a tape of their own.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.compat import private_api, taps
from tf_ps.distribute.asynchronous.shared_optimizer import shared_optimizer_of
from tf_ps.graph.placement import on, on_cpu
from tf_ps.graph.tracing import tensors_in
from tf_ps.layers.table_layer import dense_variables, table_layers
from tf_ps.ops import meters
from tf_ps.ops.pushing import is_finite
from tf_ps.ops.step import step_context
from tf_ps.ops.step.training_pull import forms_of
from tf_ps.training import micro_batches, xla
from tf_ps.training.activations import Activations, copied
from tf_ps.training.batch import Batch, DensePass, Gradients
from tf_ps.training.hooks import Hooks
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.split import Split, stopping_at_the_split

if TYPE_CHECKING:
    from tf_ps.training.model import Model


class Looked(NamedTuple):
    """What `lookup` gives `dense`."""

    activations: Activations
    batch: Batch


class Feedback(NamedTuple):
    """What `dense` gives `update`."""

    gradients: list[tf.Tensor]  # for each of the activations' floats
    loss_scale: tf.Tensor | None
    is_finite: tf.Tensor | bool


class Result(NamedTuple):
    feedback: Feedback
    predictions: Activations
    loss: tf.Tensor
    watched: dict[str, list[Any]]  # for callbacks, by name


@dataclass
class Context:
    """What `lookup` keeps for the backward pass."""

    step: step_context.Step
    tape: tf.GradientTape
    floats: list[tf.Tensor]
    model: keras.Model

    def dense_weights_read(self) -> list[keras.Variable]:
        """Those of the model that the sparse part has used, whichever layer owns them."""
        read = set(map(id, self.tape.watched_variables()))
        weights = [each for each in dense_variables(self.model) if each.trainable]
        return [each for each in weights if read.intersection(map(id, forms_of(each)))]

    def backward(self, gradients: Gradients) -> Gradients:
        """Hands the tables' gradients to the step, and gives those of the model's weights."""
        weights, strategy = self.model.trainable_weights, self.model.distribute_strategy
        if tf.distribute.in_cross_replica_context():  # where the first replica's copy was read
            weights = [strategy.experimental_local_results(each.value)[0] for each in weights]
        flowing = [pair for pair in zip(self.floats, gradients, strict=True) if pair[1] is not None]
        if not flowing:
            return [None] * len(weights)
        with step_context.within(self.step), on_cpu():
            outputs, given = map(list, zip(*flowing, strict=True))
            found = self.tape.gradient(outputs, weights, given)
            # A persistent tape drops a push inside a branch, unless its anchor's gradient is used.
            with tf.control_dependencies([tf.identity(one) for one in tensors_in(found)]):
                return copied(found) if private_api.is_persistent(self.tape) else found


class TrainingStep:
    """Call it for the three in one graph. A pipeline traces them apart."""

    def __init__(self, model: "Model", split: Split, options: Pipeline, hooks: Hooks) -> None:
        self.model, self.split, self.options, self.hooks = model, split, options, hooks

    def __call__(self, data: Any) -> dict[str, Any]:
        outer = step_context.current()  # a user's own, which then makes the update
        step = outer or self.model._new_step(data, self.model._loss_scale())
        looked, context = self.lookup(data, step)
        if self.hooks.times_steps:
            meters.add(activation_bytes=meters.bytes_in(looked.activations.outputs))
        with on(self.split.named_device), step_context.within(step):
            result = self.dense(looked, context.backward)
            logs = self.measure(looked.batch, result)
        if outer is None:
            self.update([context], [result.feedback])
        return logs

    def lookup(
        self, data: Any, step: step_context.Step, persistent: bool = False
    ) -> tuple[Looked, Context]:
        """On the CPU: one op for all ids, and whatever else the sparse part does."""
        model, batch = self.model, Batch.of(data)
        with (
            on_cpu(),
            step_context.within(step),
            tf.GradientTape(persistent) as tape,
            taps.collecting() as seen,
            stopping_at_the_split(model),
        ):
            # Through the model, which casts the inputs, and in which the layers find the loss.
            outputs = model(batch.x, training=True)
            losses = private_api.take_added_losses(model)
            activations = copied(Activations.of(outputs, losses, seen), "activation")
        batch = batch._replace(loss_weight=self.hooks.weigh(batch.x, batch.weight))
        return Looked(activations, batch), Context(step, tape, activations.floats(), model)

    def dense(self, looked: Looked, backward: Callable[[Gradients], Gradients] | None) -> Result:
        """Forward, loss, backward and the optimiser, on the present device.

        With `backward`, the weights of the sparse part take part in the optimiser's step.
        """
        model, (activations, batch) = self.model, looked
        scale, given = model._loss_scale(), activations._replace(seen={})
        taps.show(activations.seen)  # a user's own step is watched at its `compute_loss`
        if self.options._splits:
            passed = micro_batches.dense_pass(self._pass, model, given, batch, self.options)
        else:
            passed = self._pass(given, batch)
        seen = {**activations.seen, **passed.predictions.seen}
        watched = self.hooks.collect(batch, passed.predictions.outputs, passed.loss, seen)

        # Nothing moves before the callbacks' checks have passed.
        with tf.control_dependencies(checks := self.hooks.check(watched)):
            gradients = copied(passed.d_activations) if checks else passed.d_activations
            if not model.trainable_weights:
                warnings.warn("The model does not have any trainable weights.", stacklevel=2)
            elif backward is None:
                alarms = [] if scale is None else list(map(_alarm, tensors_in(gradients)))
                self._apply(passed.d_weights, alarms)
            else:
                d_sparse = backward(gradients)
                alarms = [d for d, is_one in zip(d_sparse, self._anchors(), strict=True) if is_one]
                self._apply(_summed(passed.d_weights, d_sparse), tensors_in(alarms))
        # The scale falls exactly when the optimiser has skipped the step.
        finite = None if scale is None else model._loss_scale() >= scale
        predictions = passed.predictions._replace(seen={})
        return Result(Feedback(gradients, scale, finite), predictions, passed.loss, watched)

    def update(self, contexts: Sequence[Context], feedbacks: Sequence[Feedback]) -> None:
        """One push for all tables, once the backward pass of each context has run."""
        for context, feedback in zip(contexts, feedbacks, strict=True):
            if feedback.loss_scale is not None:
                context.step.loss_scale = feedback.loss_scale
                context.step.is_finite = feedback.is_finite
        with on_cpu():
            step_context.push([context.step for context in contexts])

    def measure(self, batch: Batch, result: Result) -> dict[str, Any]:
        """Updates the metrics, shows the callbacks what they watch, and gives the logs."""
        self.hooks.observe(result.watched)
        model, replicas = self.model, tf.distribute.get_strategy().num_replicas_in_sync
        loss = result.loss * replicas if replicas > 1 else result.loss
        private_api.track_loss(model, loss, batch.examples)
        predictions = result.predictions.unpack()
        return model.compute_metrics(batch.x, batch.y, predictions, sample_weight=batch.weight)

    def _pass(
        self,
        activations: Activations,
        batch: Batch,
        weigh: Callable[[tf.Tensor], tf.Tensor] = lambda loss: loss,
    ) -> DensePass:
        model, activations = self.model, copied(activations)
        with tf.GradientTape() as tape:
            tape.watch(floats := activations.floats())
            with private_api.as_outermost(model, training=True), taps.collecting() as seen:
                given = activations.unpack(model)
                if model._compiles_dense_part and private_api.trace() is not None:
                    outputs = xla.call_compiled(model, self.split, given)
                else:
                    outputs = self.split.dense(given, True)
            taps.show(seen)
            loss = private_api.training_loss(model, batch.x, batch.y, outputs, batch.loss_weight)
            scaled = model.optimizer.scale_loss(loss := weigh(loss))
        d_floats, d_weights = tape.gradient(scaled, (floats, model.trainable_weights))
        dense = [None if one is None else tf.convert_to_tensor(one) for one in d_floats]
        predictions = Activations.of(outputs, seen=seen)
        return DensePass(predictions, loss, copied(dense, "activation_gradient"), d_weights)

    def _anchors(self) -> list[bool]:
        """For each trainable weight."""
        anchors = {id(layer.anchor) for layer in table_layers(self.model)}
        return [id(weight) in anchors for weight in self.model.trainable_weights]

    def _apply(self, gradients: Gradients, alarms: Sequence[tf.Tensor]) -> None:
        """One step of the optimiser. Each alarm is zero, or NaN if a table's gradient overflowed.

        The anchors are left out: they stay zero, and each would cost a copy between devices.
        """
        build_optimizer(self.model)
        optimizer, weights = self.model.optimizer, self.model.trainable_weights
        anchors, gradients = self._anchors(), list(gradients)
        chosen = [i for i, is_anchor in enumerate(anchors) if not is_anchor]
        # An optimiser needs some gradient to count the step, and a shared one counts by weight.
        if shared_optimizer_of(self.model) or all(gradients[i] is None for i in chosen):
            chosen = list(range(len(weights)))
            pairs = zip(anchors, gradients, strict=True)
            gradients = [tf.zeros([]) if is_anchor else own for is_anchor, own in pairs]
        if alarms and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            first = next(i for i in chosen if gradients[i] is not None)
            with tf.device(alarms[0].device):
                alarm = tf.add_n(alarms)
            gradient = tf.convert_to_tensor(gradients[first])
            gradients[first] = gradient + tf.cast(alarm, gradient.dtype)
        optimizer.apply([gradients[i] for i in chosen], [weights[i] for i in chosen])


def build_optimizer(model: keras.Model) -> None:
    if not model.optimizer.built:
        with keras.name_scope(model.optimizer.name):
            model.optimizer.build(model.trainable_weights)


def _alarm(gradient: tf.Tensor) -> tf.Tensor:
    return tf.where(is_finite(tf.cast(gradient, tf.float32)), 0.0, float("nan"))


def _summed(*parts: Gradients) -> Gradients:
    def total(values: Sequence[Any]) -> Any:
        present = [value for value in values if value is not None]
        return tf.add_n(present) if len(present) > 1 else next(iter(present), None)

    return [total(values) for values in zip(*parts, strict=True)]
