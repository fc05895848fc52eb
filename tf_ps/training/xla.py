"""XLA for the dense part alone."""

import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_ps.compat import private_api, taps
from tf_ps.graph.tracing import op_types_in
from tf_ps.ops.step import statistics, step_context
from tf_ps.training.activations import Activations
from tf_ps.training.split import Split


def can_compile(split: Split | None) -> bool:
    """As Keras does, warns where XLA cannot be had."""
    obstacles = ["the model has no dense part without lookups"] * (split is None)
    for layer in every_layer(split.dense_layers if split else []):
        if not layer.supports_jit:
            obstacles.append(f"its layer '{layer.name}' does not support it")
        elif waits_for_other_replicas(layer):
            obstacles.append(f"its layer '{layer.name}' waits for the other replicas")
    if obstacles:
        _warn_of(obstacles[0])
    return not obstacles


def _obstacle_in(graph: tf.Graph, activations: Any) -> str:
    """What only a trace shows."""
    for one in tf.nest.flatten(activations):
        if isinstance(one, tf.SparseTensor) or getattr(one, "dtype", None) == tf.string:
            return "it takes a sparse tensor or strings"
    return "it calls Python" if any("PyFunc" in kind for kind in op_types_in(graph)) else ""


def _warn_of(obstacle: str) -> None:
    warnings.warn(
        f"Model doesn't support `jit_compile=True`, even for the tower: {obstacle}.", stacklevel=3
    )


def every_layer(layers: list[keras.Layer]) -> list[keras.Layer]:
    return [inner for layer in layers for inner in private_api.all_layers(layer)]


def waits_for_other_replicas(layer: keras.Layer) -> bool:
    sums = getattr(layer, "synchronized", False) or getattr(layer, "per_batch", False)
    return bool(sums) and tf.distribute.get_strategy().num_replicas_in_sync > 1


def call_compiled(model: keras.Model, split: Split, activations: Any) -> Any:
    """The dense part in training, as one XLA program forward and one backward.

    Variables go in and out as values, since XLA reaches none on another device or replica.
    """
    owned = [
        v for layer in split.dense_layers for v in (*layer.variables, *layer.metrics_variables)
    ]
    variables = list({id(variable): variable for variable in owned}.values())
    increments: list[statistics.Increment] = []

    def call(given: Activations, values: list[tf.Tensor]) -> Any:
        with (
            keras.StatelessScope(zip(variables, values, strict=True), collect_losses=True) as scope,
            step_context.collecting_statistics() as collected,
            taps.collecting() as seen,
        ):
            before = [scope.get_current_value(variable) for variable in variables]
            outputs = split.dense(given.unpack(), True)
        increments[:] = collected
        now = [scope.get_current_value(variable) for variable in variables]
        changed = [None if new is old else new for new, old in zip(now, before, strict=True)]
        # With its logits, or a loss would lose the gradient of a saturated sigmoid.
        return Activations.of(outputs, scope.losses, seen), changed, [e.value for e in collected]

    # A new function for each trace of the step, which may follow a change to the layers.
    compiled = tf.function(call, jit_compile=True, autograph=False)
    values = [tf.convert_to_tensor(variable.value) for variable in variables]
    given = Activations.of(activations)
    if obstacle := _obstacle_in(compiled.get_concrete_function(given, values).graph, activations):
        _warn_of(obstacle)
        return split.dense(activations, True)
    outputs, changed, added = compiled(given, values)
    for variable, value in zip(variables, changed, strict=True):
        if value is not None:
            variable.assign(value)
    for (variable, _, decay), value in zip(increments, added, strict=True):
        step_context.accumulate(variable, value, decay)
    taps.show(outputs.seen)
    return outputs.unpack(model)
