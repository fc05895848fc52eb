"""Noise-contrastive estimation."""

import functools
import math

import keras
import numpy as np
import tensorflow as tf

from tf_ps.word2vec.layers.output_layer import constant
from tf_ps.word2vec.layers.sampled_output import SampledOutput


@keras.saving.register_keras_serializable("tf_ps")
class NoiseContrastive(SampledOutput):
    """The loss of `tf.nn.nce_loss`, with negatives that are drawn afresh for each label.

    It is called like `NegativeSampling`. It differs in subtracting the log of a class's expected
    number of draws from its logit, so that `scores` learns log probabilities.

    Args:
        table: The output weights, with `padding_id=None`. Give it a bias (`wide=True`) that starts
            near -ln(classes).
        counts: How often each class occurs. Or just the number of classes, to draw uniformly.
        negatives: How many classes are drawn for each label.
        power: Classes are drawn in proportion to their count to this power.
        seed: For those draws.
        loss_reduction: As for SparseEmbedding.

    Returns:
        Each input's loss, `[batch, ...]`, summed over its labels.

    Raises:
        ValueError: The table has a padding id, or a number is out of range.

    Examples:
        >>> table = tf_ps.Table("items", dim=4, wide=True, padding_id=None)
        >>> layer = tf_ps.layers.NoiseContrastive(table, counts=[9, 4, 2])
        >>> layer(tf.ones([2, 4]), labels=tf.constant([0, 2])).shape
        TensorShape([2])
    """

    @functools.cached_property
    def _class_offsets(self) -> tf.Tensor:
        assert self._counts is not None
        expected = self.negatives * self._probabilities(self._counts)
        return constant(-np.log(expected).astype(np.float32))

    def _offsets(self, keys: tf.Tensor) -> tf.Tensor:
        if self._counts is None:
            return tf.fill(tf.shape(keys), math.log(self.classes / self.negatives))
        return tf.gather(self._class_offsets, keys)
