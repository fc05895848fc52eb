"""Hierarchical sigmoid."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_ps import _native
from tf_ps.config.checks import integer
from tf_ps.graph.placement import on_cpu
from tf_ps.ops.library import native_ops
from tf_ps.table.table import Table
from tf_ps.word2vec.layers import class_counts
from tf_ps.word2vec.layers.output_layer import Decisions, OutputLayer, constant


@keras.saving.register_keras_serializable("tf_ps")
class HierarchicalSigmoid(OutputLayer):
    """The loss -ln P(label), where a class's probability is that of its path in a Huffman tree.

    Call it as `layer(inputs, labels)`, which are as for `NegativeSampling`.

    Args:
        table: A row for each inner node, with `padding_id=None`. Its wide weight, if any, is the
            bias. The rows mean nothing under other `counts`.
        counts: How often each class occurs.
        max_code_length: A tree with a longer path is refused.
        loss_reduction: As for SparseEmbedding.

    Returns:
        Each input's loss, `[batch, ...]`, summed over its labels.

    Raises:
        ValueError: The tree is deeper than `max_code_length`, or the table has a padding id.

    Examples:
        >>> table = tf_ps.Table("nodes", dim=4, padding_id=None)
        >>> layer = tf_ps.layers.HierarchicalSigmoid(table, counts=[9, 4, 2])
        >>> tf.exp(layer.scores(tf.ones([1, 4]), [0, 1, 2])).numpy().round(3)
        array([[0.5 , 0.25, 0.25]], dtype=float32)
    """

    _LOGIT_LIMIT = 40.0  # as in PaddlePaddle

    def __init__(
        self,
        table: Table,
        counts: ArrayLike,
        max_code_length: int = 40,
        *,
        loss_reduction: str = "mean",
        **kwargs: Any,
    ) -> None:
        counts = class_counts.as_counts(counts)
        super().__init__(table, len(counts), loss_reduction, **kwargs)
        self.max_code_length = integer("max_code_length", max_code_length, 1, 2**31 - 1)
        self._counts = counts
        links, depths = np.empty(2 * len(counts) - 1, np.int32), np.empty(len(counts), np.int32)
        _native.build_huffman_tree(counts, links, depths)
        self._height = int(depths.max())
        if self._height > max_code_length:
            raise ValueError(
                f"The Huffman code of the rarest of the {len(counts):,} classes is {self._height} "
                f"long, over the maximum code length of {max_code_length}. Raise that to "
                f"{self._height}, or leave out the rarest classes."
            )
        self._links, self._depths = constant(links), constant(depths)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor, labels: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        inputs = tf.convert_to_tensor(inputs)
        with on_cpu():
            matrix = self._label_matrix(inputs, labels)
            decisions = native_ops.tf_ps_tree_paths(matrix, self._links, self._depths)
        return self._loss(inputs, Decisions(*decisions), training)

    def scores(self, inputs: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        """Scores candidate classes, for inference.

        Args:
            inputs: `[batch, dim]`.
            classes: `[n]` or `[batch, n]`.

        Returns:
            Their log probabilities, `[batch, n]`.
        """
        inputs = tf.convert_to_tensor(inputs)
        below, root = self._candidates(inputs, classes), 2 * self.classes - 2
        total: Any = 0.0
        for _ in range(self._height):
            link = tf.cast(tf.gather(self._links, below), tf.int64)
            logits = self._logits(inputs, tf.maximum(link, 0) // 2)
            logits = tf.clip_by_value(logits, -self._LOGIT_LIMIT, self._LOGIT_LIMIT)
            step = tf.math.log_sigmoid(tf.where(link % 2 == 1, logits, -logits))
            total += tf.where(below == root, 0.0, step)
            below = tf.where(below == root, below, self.classes + link // 2)
        return total

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "counts": class_counts.to_config(self._counts),
            "max_code_length": self.max_code_length,
        }
