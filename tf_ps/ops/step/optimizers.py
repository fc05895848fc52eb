"""What a step needs to know of a Keras optimiser."""

import keras


def scales_loss(optimizer: keras.optimizers.Optimizer) -> bool:
    factor = getattr(optimizer, "loss_scale_factor", None)
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or bool(factor)


def unwrapped(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """The one that updates the weights, within any LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)
