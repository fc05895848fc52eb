"""Mends the places where Keras takes a replica's share for the whole batch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.compat.patching import Patch, patched
from tf_ps.graph import replicas
from tf_ps.ops import all_reduce
from tf_ps.ops.step.optimizers import unwrapped

_Gradients = list[tf.Tensor]
_Pairs = list[tuple[tf.Tensor, tf.Variable]]


def as_one_batch(model: keras.Model) -> AbstractContextManager[None]:
    """Around `strategy.run`."""
    return patched(
        (on, name, partial(wrapper, getattr(on, name))) for on, name, wrapper in _wrappers(model)
    )


def _wrappers(model: keras.Model) -> Iterator[Patch]:
    outer = getattr(model, "optimizer", None)
    optimizer = unwrapped(outer)
    if isinstance(outer, keras.optimizers.LossScaleOptimizer):
        yield outer, "check_finite", _finite_on_all
    if optimizer and (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue):
        yield optimizer, private_api.CLIP, _clipping_the_sum
        yield optimizer, private_api.SUM_OVER_REPLICAS, lambda _, summed: summed
    elif optimizer and all_reduce.spans(model.distribute_strategy):
        yield optimizer, private_api.SUM_OVER_REPLICAS, _summing
    for layer in private_api.all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized:
            yield layer, private_api.MOMENTS, partial(_moments_unless_empty, layer)


def _finite_on_all(
    is_finite: Callable[[_Gradients], tf.Tensor], gradients: _Gradients
) -> tf.Tensor:
    """Keras' loss scaling looks at one replica's gradients, and would apply another's overflow."""
    return tf.equal(replicas.summed(1 - tf.cast(is_finite(gradients), tf.float32)), 0)


def _clipping_the_sum(
    clip: Callable[[_Gradients], _Gradients], gradients: _Gradients
) -> _Gradients:
    """Keras clips each replica's part, and adds them up afterwards."""
    return clip(all_reduce.summed_gradients(gradients))


def _summing(_: Callable[[_Pairs], _Pairs], pairs: _Pairs) -> _Pairs:
    gradients, weights = zip(*pairs, strict=True)
    return list(zip(all_reduce.summed_gradients(gradients), weights, strict=True))


def _moments_unless_empty(layer: Any, moments: Any, inputs: Any, *args: Any) -> Any:
    """Those of no examples are NaN, which would reach the averages and every replica's weights."""
    averages = layer.moving_mean, layer.moving_variance
    return tuple(
        tf.where(tf.size(inputs) > 0, found, tf.cast(average, found.dtype))
        for found, average in zip(moments(inputs, *args), averages, strict=True)
    )
