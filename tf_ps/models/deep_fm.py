"""DeepFM (Guo et al., 2017)."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from tf_ps.models.ranking_model import RankingModel
from tf_ps.models.tower import Tower


class _FactorisationTower(Tower):
    def _first_order(self, activations: Mapping[str, tf.Tensor]) -> tf.Tensor:
        vectors = tf.cast(activations["vectors"], tf.float32)
        twice = tf.square(tf.reduce_sum(vectors, 1)) - tf.reduce_sum(tf.square(vectors), 1)
        return activations["wide"] + tf.reduce_sum(twice, 1, keepdims=True) / 2


@keras.saving.register_keras_serializable("tf_ps")
class DeepFM(RankingModel):
    """Wide&deep whose wide part also sums the dot product of each pair of slots' vectors.

    >>> from tf_ps import Table
    >>> DeepFM(Table("ads", dim=4, wide=True))(keras.ops.ones((2, 26), "int64")).shape
    TensorShape([2, 1])

    Its inputs, outputs, arguments and errors are `WideDeep`'s. Vectors of different widths are
    multiplied over the narrower one's.
    """

    _TOWER = _FactorisationTower
    _NEEDS_VECTORS = True
