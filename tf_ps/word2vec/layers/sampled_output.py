"""What negative sampling and noise-contrastive estimation have in common."""

import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_ps import _native
from tf_ps.config.checks import integer, number
from tf_ps.graph.ids import as_ids
from tf_ps.graph.placement import on_cpu
from tf_ps.ops.library import native_ops
from tf_ps.table.table import Table
from tf_ps.word2vec.layers import class_counts
from tf_ps.word2vec.layers.output_layer import Decisions, OutputLayer, constant


class SampledOutput(OutputLayer):
    """Tells each label from classes that are drawn at random. A class's number is its key."""

    def __init__(
        self,
        table: Table,
        counts: ArrayLike,
        negatives: int = 5,
        *,
        power: float = 0.75,
        seed: int | None = None,
        loss_reduction: str = "mean",
        **kwargs: Any,
    ) -> None:
        uniform = isinstance(counts, numbers.Integral)
        known = None if uniform else class_counts.as_counts(counts)
        classes = integer("counts", counts, 2, 2**63 - 1) if known is None else len(known)
        super().__init__(table, classes, loss_reduction, **kwargs)
        self.negatives = integer("negatives", negatives, 1, 2**20)
        self.power, self.seed = number("power", power, 0, 4), seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self._counts = known
        aliases = np.empty((0 if known is None else classes, 2), np.int32)
        if known is not None:
            _native.build_aliases(self._probabilities(known), aliases)
        self._aliases = constant(aliases)

    def _probabilities(self, counts: class_counts.Counts) -> class_counts.Counts:
        weights = (counts / counts.max()) ** self.power
        return weights / weights.sum()

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        inputs: tf.Tensor,
        labels: tf.Tensor,
        samples: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        inputs = tf.convert_to_tensor(inputs)
        with on_cpu():
            matrix = self._label_matrix(inputs, labels)
            decisions = native_ops.tf_ps_sample_classes(
                matrix,
                self._aliases,
                tf.cast(self.seed_generator.next(), tf.int64),
                tf.zeros([0], tf.int64) if samples is None else self._for_each(matrix, samples),
                classes=self.classes,
                negatives=self.negatives,
            )
        return self._loss(inputs, Decisions(*decisions), training)

    def _for_each(self, labels: tf.Tensor, samples: tf.Tensor | None) -> tf.Tensor:
        samples = as_ids(samples)
        if samples.shape[-1:] != [self.negatives]:
            raise ValueError(
                f"`samples` must have shape [{self.negatives}], or that of the labels and then "
                f"{self.negatives}, but has {samples.shape}."
            )
        lines = tf.reshape(samples, [-1, self.negatives])
        return tf.broadcast_to(lines, [tf.size(labels), self.negatives])

    def scores(self, inputs: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        """Scores candidate classes, for inference.

        Args:
            inputs: `[batch, dim]`.
            classes: `[n]` or `[batch, n]`.

        Returns:
            Their logits, `[batch, n]`.
        """
        inputs = tf.convert_to_tensor(inputs)
        return self._logits(inputs, self._candidates(inputs, classes))

    def get_config(self) -> dict[str, Any]:
        counts = self.classes if self._counts is None else class_counts.to_config(self._counts)
        own = {"negatives": self.negatives, "power": self.power, "seed": self.seed}
        return {**super().get_config(), "counts": counts, **own}
