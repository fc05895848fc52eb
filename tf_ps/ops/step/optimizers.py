"""What a step needs to know of a Keras optimiser."""

from typing import Any

import keras


def scales_loss(optimizer: Any) -> bool:
    factor = getattr(optimizer, "loss_scale_factor", None)
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or bool(factor)


def unwrapped(optimizer: Any) -> Any:
    """The one that updates the weights, within any LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)
