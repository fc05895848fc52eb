"""XLA for the tower alone."""

import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_ps.ops import private_api, statistics, step_context
from tf_ps.training.crossing import Crossing


class CompiledTower:
    """Calls a tower in training, as one XLA program forward and one backward."""

    def __init__(self, tower: keras.Layer) -> None:
        self._tower = tower

    @classmethod
    def of(cls, tower: keras.Layer) -> "CompiledTower | None":
        """As Keras does, warns and goes on without XLA where it cannot be had."""
        obstacles = [
            f"its layer '{layer.name}' does not support it"
            for layer in private_api.all_layers(tower)
            if not layer.supports_jit
        ]
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            obstacles.append("the strategy has several replicas")
        if not obstacles:
            return cls(tower)
        warnings.warn(
            f"Model doesn't support `jit_compile=True`, even for the tower: {obstacles[0]}.",
            stacklevel=2,
        )
        return None

    def __call__(self, activations: Any) -> Any:
        increments: list[statistics.Increment] = []

        def call(given: Crossing) -> tuple[Crossing, list[tf.Tensor]]:
            with step_context.collecting_statistics() as collected:
                outputs = self._tower(given.unpack(), training=True)
            increments[:] = collected
            # Without its logits, a loss would lose the gradient of a saturated sigmoid.
            return Crossing.of(outputs, self._tower), [each.value for each in collected]

        # A new function for each trace of the step, which may follow a change to the layers.
        compiled = tf.function(call, jit_compile=True, autograph=False)
        outputs, values = compiled(Crossing.of(activations))
        for (variable, _, decay), value in zip(increments, values, strict=True):
            statistics.accumulate(variable, value, decay)
        return outputs.unpack(self._tower)
