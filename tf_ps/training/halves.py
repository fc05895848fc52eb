"""The training step of a SplitModel, in pieces that each keep to one device.

A tape puts its backward ops on the device of whoever asks for the gradient, wherever the forward
ops were. So each half has a tape of its own.
"""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.distribute.batch_shares import examples_in
from tf_ps.layers.table_layer import table_layers
from tf_ps.ops import private_api
from tf_ps.ops.placement import on, on_cpu
from tf_ps.ops.tracing import tensors_in
from tf_ps.training.crossing import Crossing, copied

Gradients = list[Any]  # with None where none flows

_embedding: ContextVar[keras.Model | None] = ContextVar("embedding", default=None)


class Batch(NamedTuple):
    x: Any
    y: Any
    weight: Any
    examples: Any

    @classmethod
    def of(cls, data: Any) -> "Batch":
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        with on_cpu():
            return cls(x, y, weight, examples_in(x))


class TowerPass(NamedTuple):
    predictions: Any
    loss: tf.Tensor
    d_crossing: Gradients  # for each of the crossing's floats
    d_weights: Gradients  # for each of the model's trainable weights


def overrides(model: keras.Model, method: str) -> bool:
    """Whether it is a user's, and not that of Keras or tf_ps."""
    owner = next(cls for cls in type(model).__mro__ if method in vars(cls))
    return owner.__module__.partition(".")[0] not in ("keras", "tf_ps")


def has_cut(model: keras.Model) -> bool:
    return hasattr(model, "_call_tower")


def stops_at_the_cut(model: keras.Model) -> bool:
    return _embedding.get() is model


def embed(
    model: keras.Model, x: Any, persistent: bool = False
) -> tuple[Crossing, Callable[[Gradients], Gradients]]:
    """The activations, and their backward pass, which gives the tables their gradients."""
    token = _embedding.set(model)
    try:
        with on_cpu(), tf.GradientTape(persistent) as tape:
            # Through the model, which casts the inputs, and in which the layers find the loss.
            crossing = copied(Crossing.of(model(x, training=True), model), "activation")
    finally:
        _embedding.reset(token)

    def backward(d_crossing: Gradients) -> Gradients:
        weights = model.trainable_weights
        flowing = [p for p in zip(crossing.floats(), d_crossing, strict=True) if p[1] is not None]
        if not flowing:
            return [None] * len(weights)
        with on_cpu():
            outputs, gradients = map(list, zip(*flowing, strict=True))
            found = tape.gradient(outputs, weights, gradients)
            if not persistent:
                return found
            # Such a tape drops a push inside a branch, unless its anchor's gradient is used.
            with tf.control_dependencies([tf.identity(one) for one in tensors_in(found)]):
                return copied(found)

    return crossing, backward


def tower_pass(
    model: keras.Model,
    crossing: Crossing,
    batch: Batch,
    weigh: Callable[[tf.Tensor], tf.Tensor] = lambda loss: loss,
) -> TowerPass:
    """Forward, loss and backward, on the present device. `weigh` changes the loss."""
    crossing = copied(crossing)
    with tf.GradientTape() as tape:
        tape.watch(floats := crossing.floats())
        with private_api.as_outermost(model):
            predictions = model._call_tower(crossing.unpack(model), True)
        loss = weigh(private_api.training_loss(model, batch.x, batch.y, predictions, batch.weight))
        scaled = model.optimizer.scale_loss(loss)
    d_floats, d_weights = tape.gradient(scaled, (floats, model.trainable_weights))
    dense = [None if one is None else tf.convert_to_tensor(one) for one in d_floats]
    return TowerPass(predictions, loss, copied(dense, "activation_gradient"), d_weights)


def summed(*parts: Gradients) -> Gradients:
    def total(values: Sequence[Any]) -> Any:
        present = [value for value in values if value is not None]
        return tf.add_n(present) if len(present) > 1 else next(iter(present), None)

    return [total(values) for values in zip(*parts, strict=True)]


def are_anchors(model: keras.Model) -> list[bool]:
    """For each trainable weight."""
    anchors = {id(layer.anchor) for layer in table_layers(model)}
    return [id(weight) in anchors for weight in model.trainable_weights]


def build_optimizer(model: keras.Model) -> None:
    if not model.optimizer.built:
        with keras.name_scope(model.optimizer.name):
            model.optimizer.build(model.trainable_weights)


def update(model: keras.Model, gradients: Gradients, alarms: Sequence[tf.Tensor]) -> None:
    """One step of the optimiser. Each alarm is zero, or NaN if a table's gradient overflowed.

    The anchors are left out: they stay zero, and each would cost a copy between devices.
    """
    build_optimizer(model)
    optimizer, weights = model.optimizer, model.trainable_weights
    anchors, gradients = are_anchors(model), list(gradients)
    chosen = [i for i, is_anchor in enumerate(anchors) if not is_anchor]
    if not any(gradients[i] is not None for i in chosen):  # the optimiser still counts the step
        chosen = list(range(len(weights)))
        gradients = [tf.zeros([]) if is_anchor else None for is_anchor in anchors]
    if alarms and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        first = next(i for i in chosen if gradients[i] is not None)
        with tf.device(alarms[0].device):
            alarm = tf.add_n(alarms)
        gradient = tf.convert_to_tensor(gradients[first])
        gradients[first] = gradient + tf.cast(alarm, gradient.dtype)
    optimizer.apply([gradients[i] for i in chosen], [weights[i] for i in chosen])


def finish(model: keras.Model, passed: TowerPass, d_embed: Gradients) -> None:
    """Updates the weights of both halves."""
    pairs = zip(d_embed, are_anchors(model), strict=True)
    alarms = [gradient for gradient, is_anchor in pairs if is_anchor and gradient is not None]
    update(model, summed(passed.d_weights, d_embed), alarms)


def measure(model: keras.Model, batch: Batch, predictions: Any, loss: tf.Tensor) -> Any:
    """Updates the metrics, and gives the step's logs."""
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    private_api.track_loss(model, loss * replicas if replicas > 1 else loss, batch.examples)
    return model.compute_metrics(batch.x, batch.y, predictions, sample_weight=batch.weight)


def train_step(model: keras.Model, data: Any) -> Any:
    """What Keras' step computes."""
    batch = Batch.of(data)
    crossing, backward = embed(model, batch.x)
    with on(model.tower_device):
        passed = tower_pass(model, crossing, batch)
        if model.trainable_weights:
            finish(model, passed, backward(passed.d_crossing))
        else:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        return measure(model, batch, passed.predictions, passed.loss)
