"""A batch, and what one pass of the dense part makes of it."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.distribute.sync.batch_shares import examples_in
from tf_ps.graph.placement import on_cpu
from tf_ps.training.activations import Activations

Gradients = list[tf.Tensor | tf.IndexedSlices | None]  # with None where none flows


class Batch(NamedTuple):
    x: Any
    y: Any
    weight: Any
    loss_weight: Any  # `weight`, unless a callback has changed it for the loss
    examples: tf.Tensor

    @classmethod
    def of(cls, data: Any) -> "Batch":
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        with on_cpu():
            return cls(x, y, weight, weight, examples_in(x))


class DensePass(NamedTuple):
    predictions: Activations
    loss: tf.Tensor
    d_activations: Gradients  # for each of their floats
    d_weights: Gradients  # for each of the model's trainable weights
