"""Normalisation by statistics that are summed over the whole stream."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ps.config.checks import integer, number
from tf_ps.graph import replicas
from tf_ps.layers.feature import Shape
from tf_ps.ops.library import check_backend
from tf_ps.ops.step import step_context
from tf_ps.ops.step.statistics import declare
from tf_ps.ops.step.step_context import accumulate

_NO_SHOWS = 1e-7
_OPTIONS = ("slot_dim", "slots", "decay", "per_batch", "epsilon", "initial_size", "scale_and_shift")


@keras.saving.register_keras_serializable("tf_ps")
class DataNorm(keras.Layer):
    """Normalises each column of `[batch, columns]` by running statistics, as PaddlePaddle's does.

    The output is `(x - sum / size) * sqrt(size / square_sum)`. The present batch plays no part in
    its own output, so training and serving agree. Each training step multiplies the three
    statistics by `decay`, and adds its count, its sum, and its squares about the mean so far.
    Values that are not finite are not added.

    Args:
        slot_dim: The columns are blocks of this width, each starting with a slot's ln(show+1). A
            block without shows gives zeros, gets no gradient, and is left out of the statistics.
        slots: How many blocks there are, if plain columns follow them.
        decay: What each step multiplies the statistics by.
        per_batch: Adds a batch's means with a count of 1, so that its size does not matter.
        epsilon: Added to each square.
        initial_size: The weight of the first statistics, a mean of 0 and a variance of 1.
        scale_and_shift: Follows with a trained factor and bias for each column.

    Returns:
        A tensor of the input's shape.

    Raises:
        ValueError: `slots` is given without `slot_dim`, or a number is out of range.

    Examples:
        >>> layer = tf_ps.layers.DataNorm(initial_size=1, decay=1)
        >>> layer(tf.constant([[4.0]]), training=True).numpy().tolist()  # at first the identity
        [[4.0]]
        >>> layer.batch_sum.numpy().tolist(), layer.batch_size.numpy().tolist()
        ([4.0], [2.0])
    """

    def __init__(
        self,
        slot_dim: int | None = None,
        *,
        slots: int | None = None,
        decay: float = 0.999999,
        per_batch: bool = False,
        epsilon: float = 1e-5,
        initial_size: float = 1e4,
        scale_and_shift: bool = False,
        **kwargs: Any,
    ) -> None:
        check_backend()
        super().__init__(**{**kwargs, "autocast": False})
        if slots is not None and slot_dim is None:
            raise ValueError("`slots` counts blocks, so it needs their width, `slot_dim`.")
        self.slot_dim = None if slot_dim is None else integer("slot_dim", slot_dim, 1, 2**31)
        self.slots = None if slots is None else integer("slots", slots, 1, 2**31)
        self.decay = number("decay", decay, 0, 1, open_="(")
        self.epsilon = number("epsilon", epsilon, 0, open_="(")
        self.initial_size = number("initial_size", initial_size, 0, open_="(")
        self.per_batch, self.scale_and_shift = bool(per_batch), bool(scale_and_shift)
        self.input_spec = keras.layers.InputSpec(ndim=2)

    def build(self, input_shape: Shape) -> None:
        columns = input_shape[-1]
        if columns is None:
            raise ValueError(f"DataNorm needs a known number of columns, but got {input_shape}.")
        width = self.slot_dim or 1
        self._blocks = 0 if self.slot_dim is None else self.slots or -(-columns // width)
        if self._blocks * width > columns:
            raise ValueError(
                f"The {columns} columns of '{self.name}' are not {self._blocks} blocks of {width}. "
                "Check `slot_dim`, and give `slots` if other columns follow the blocks."
            )

        def vector(name: str, value: float, **options: Any) -> keras.Variable:
            start = keras.initializers.Constant(value)
            return self.add_weight(
                name=name, shape=(columns,), initializer=start, autocast=False, **options
            )

        # In float32, a size of 2^24 would stop counting, and such a decay is a few bits from 1.
        summed = {"dtype": "float64", "trainable": False}
        self.batch_size = vector("batch_size", self.initial_size, **summed)
        self.batch_sum = vector("batch_sum", 0, **summed)
        self.batch_square_sum = vector("batch_square_sum", self.initial_size, **summed)
        for variable in self._statistics():
            declare(variable, self.decay)
        if self.scale_and_shift:
            self.scale, self.bias = vector("scale", 1), vector("bias", 0)
        self.input_spec = keras.layers.InputSpec(ndim=2, axes={-1: columns})

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        x = tf.cast(inputs, self.variable_dtype)
        size, total, squares = map(tf.convert_to_tensor, self._statistics())
        mean = tf.cast(tf.math.divide_no_nan(total, size), x.dtype)
        factor = tf.cast(tf.sqrt(tf.math.divide_no_nan(size, squares)), x.dtype)
        centred, shown = x - mean, self._shown(x)
        y = centred * factor
        if self.scale_and_shift:
            y = y * self.scale + self.bias
        # None is what `fit` leaves when a model's own `call` has no `training` argument.
        in_step = training is None and step_context.current() is not None
        if self.trainable and (training or in_step):
            self._learn(tf.stop_gradient(x), tf.stop_gradient(centred), shown)
        return tf.cast(y if shown is None else y * shown, self.compute_dtype)

    def shift(self, decay: float) -> None:
        """Moves the mean of each block's ln(show+1) by ln(decay), as a table's `shrink` does.

        Args:
            decay: That of the table's retention.

        Raises:
            ValueError: The layer has no `slot_dim`.
        """
        if self.slot_dim is None:
            raise ValueError(f"'{self.name}' has no `slot_dim`, so it knows of no shows to shift.")
        starts = np.arange(self._blocks) * self.slot_dim
        step = math.log(number("decay", decay, 0, 1, open_="("))
        total = self.batch_sum.numpy().copy()
        total[starts] += self.batch_size.numpy()[starts] * step
        self.batch_sum.assign(total)

    def _statistics(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return self.batch_size, self.batch_sum, self.batch_square_sum

    def _shown(self, x: tf.Tensor) -> tf.Tensor | None:
        """1 for each value that counts, and 0 for those of a block without shows."""
        if self.slot_dim is None:
            return None
        end = self._blocks * self.slot_dim
        firsts = tf.cast(tf.abs(x[:, : end : self.slot_dim]) >= _NO_SHOWS, x.dtype)
        blocks = tf.reshape(tf.tile(firsts[:, :, None], [1, 1, self.slot_dim]), [-1, end])
        return tf.pad(blocks, [[0, 0], [0, x.shape[1] - end]], constant_values=1)

    def _learn(self, x: tf.Tensor, centred: tf.Tensor, shown: tf.Tensor | None) -> None:
        shown = tf.ones_like(x) if shown is None else shown
        parts = shown, x * shown, tf.square(centred) * shown
        sums = tf.cast(tf.stack([tf.reduce_sum(part, 0) for part in parts]), tf.float64)
        # One bad example would otherwise stay in the statistics for good.
        sums = tf.where(tf.reduce_all(tf.math.is_finite(sums)), sums, tf.zeros_like(sums))
        count, total, squares = tf.unstack(sums)
        increments = [count, total, squares + count * self.epsilon]
        if self.per_batch:
            count = replicas.summed(count)
            increments = [tf.math.divide_no_nan(each, count) for each in increments]
        for variable, increment in zip(self._statistics(), increments, strict=True):
            accumulate(variable, increment, self.decay)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in _OPTIONS}}
