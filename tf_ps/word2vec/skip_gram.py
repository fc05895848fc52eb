"""Skip-gram word2vec."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray

from tf_ps.client.cluster import Cluster
from tf_ps.config.checks import integer
from tf_ps.config.initializer import Initializer
from tf_ps.config.optimizer_config import OptimizerLike
from tf_ps.config.optimizers import Adagrad
from tf_ps.layers import HierarchicalSigmoid, NegativeSampling, NoiseContrastive, SparseEmbedding
from tf_ps.table.table import Table
from tf_ps.training.model import Model
from tf_ps.word2vec.layers import class_counts
from tf_ps.word2vec.layers.output_layer import NO_LABEL, OutputLayer, as_classes, within

LOSSES = ("negative", "nce", "hierarchical")
DEFAULT_OPTIMIZER = Adagrad(0.2, initial_accumulator_value=0.1)


@keras.saving.register_keras_serializable("tf_ps")
class SkipGram(Model):
    """Learns word vectors by predicting the words around each.

    It maps word numbers to their vectors. Compile it without a loss, and fit it on `(words,
    contexts)`, where the contexts are `[batch]`, or `[batch, n]` and padded with -1.

    The loss that it reports is the mean over pairs of words. The tables get the gradient of their
    sum, as in word2vec, so that a pair weighs the same at any batch size.

    Args:
        counts: How often each word occurs.
        dim: The width of the vectors.
        loss: "negative" (sampling), "nce" or "hierarchical" (sigmoid), or several, which are added.
        negatives: As for NegativeSampling.
        power: As for NegativeSampling. 0 draws uniformly.
        max_code_length: As for HierarchicalSigmoid.
        optimizer: The tables'. By default Adagrad at a rate of 0.2.
        seed: For the tables' initial values and the draws.
        cluster: Where the tables live. By default the cluster that was opened last, or else this
            process.
        name: The input table's name, and how those of the output tables begin.

    Returns:
        The words' vectors, `[batch, dim]`.

    Raises:
        ValueError: The loss is unknown, or the model is compiled with one.

    Examples:
        >>> model = tf_ps.models.SkipGram(counts=[9, 4, 2], dim=8)
        >>> model.compile()
        >>> history = model.fit(np.array([0, 1, 2]), np.array([1, 0, 0]), verbose=0)
        >>> model.vectors().shape
        (3, 8)
    """

    def __init__(
        self,
        counts: ArrayLike,
        dim: int = 64,
        loss: str | Sequence[str] = "negative",
        *,
        negatives: int = 5,
        power: float = 0.75,
        max_code_length: int = 40,
        optimizer: "OptimizerLike | None" = None,
        seed: int = 0,
        cluster: Cluster | None = None,
        name: str = "words",
        **kwargs: Any,
    ) -> None:
        losses = [loss] if isinstance(loss, str) else list(loss)
        if not losses or set(losses) - set(LOSSES):
            raise ValueError(f"`loss` must be one or more of {LOSSES}, but is {loss!r}.")
        counts, dim = class_counts.as_counts(counts), integer("dim", dim, 1, 2**20)
        chosen = DEFAULT_OPTIMIZER if optimizer is None else optimizer

        def table(name: str, **settings: Any) -> Table:
            shared = dict(optimizer=chosen, seed=seed, padding_id=None, cluster=cluster)
            return Table(name, dim, **{"initializer": "zeros", **shared, **settings})

        def output(kind: str) -> OutputLayer:
            own: dict[str, Any] = {"loss_reduction": "sum", "name": kind}
            if kind == "hierarchical":
                return HierarchicalSigmoid(table(f"{name}_{kind}"), counts, max_code_length, **own)
            own |= {"power": power, "seed": seed}
            if kind == "negative":
                return NegativeSampling(table(f"{name}_{kind}"), counts, negatives, **own)
            # Every word then starts with the probability 1 / V.
            bias = Initializer("constant", -math.log(len(counts)))
            weights = table(f"{name}_{kind}", wide=True, wide_initializer=bias)
            return NoiseContrastive(weights, counts, negatives, **own)

        inputs = table(name, initializer=Initializer("uniform", -0.5 / dim, 0.5 / dim))
        self._assemble(
            SparseEmbedding(inputs, loss_reduction="sum", name="embedding"),
            [output(kind) for kind in LOSSES if kind in losses],
            name=name,
            **kwargs,
        )

    def _assemble(
        self, embedding: SparseEmbedding, heads: list[OutputLayer], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.embedding, self.heads = embedding, heads

    def build(self, input_shape: object) -> None:
        """There is nothing to size."""

    @tf.autograph.experimental.do_not_convert
    def call(self, words: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        words = as_classes(words)
        with within(words, self.heads[0].classes, "word"):
            return self.embedding(tf.identity(words), training=training)

    @tf.autograph.experimental.do_not_convert
    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        if y is None or self.loss is not None:
            raise ValueError("Compile a SkipGram without a loss, and fit it on (words, contexts).")
        each = [head(y_pred, y, training=training) for head in self.heads]
        if isinstance(y_pred, keras.KerasTensor):
            return keras.ops.sum(each[0])
        losses = tf.add_n(each)
        if sample_weight is not None:
            losses *= tf.reshape(tf.cast(sample_weight, tf.float32), tf.shape(losses))
        total = tf.reduce_sum(losses)
        pairs = tf.math.count_nonzero(as_classes(y) != NO_LABEL, dtype=tf.int32)
        mean = total / tf.cast(tf.maximum(pairs, 1), tf.float32)
        # The mean's value, with the sum's gradient. Keras adds up the replicas' values.
        mean /= tf.distribute.get_strategy().num_replicas_in_sync
        return tf.stop_gradient(mean) + (total - tf.stop_gradient(total))

    def _click_from_label(self, y: Any) -> None:
        """A context is no click."""

    def vectors(self) -> NDArray[np.float32]:
        """Reads the word vectors.

        Returns:
            float32 `[words, dim]`. A word that was never trained has its initial values.
        """
        return self.embedding.table.lookup(np.arange(self.heads[0].classes), training=True)

    def get_config(self) -> dict[str, Any]:
        layers = {"embedding": self.embedding, "heads": list(self.heads)}
        return {
            **keras.Layer.get_config(self),
            **self._sources_config(),
            **keras.saving.serialize_keras_object(layers),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> "SkipGram":
        layers = {name: config[name] for name in ("embedding", "heads")}
        model = cls.__new__(cls)
        model._assemble(**config | keras.saving.deserialize_keras_object(layers, custom_objects))
        return model
