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

    It takes what NegativeSampling takes. It differs in taking the log of a class's expected number
    of draws off its logit, so that `scores` learns log probabilities. Give it a table with a bias
    (`wide=True`) that starts near -ln(classes).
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
