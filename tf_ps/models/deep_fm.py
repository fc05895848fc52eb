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
        # A step moves each vector along the sum of the others. Undivided, that feedback grows with
        # the slots, and a few dozen of them diverge at learning rates that suit the other models.
        others = max(vectors.shape[1] - 1, 1)
        return activations["wide"] + tf.reduce_sum(twice, 1, keepdims=True) / (2 * others)


@keras.saving.register_keras_serializable("tf_ps")
class DeepFM(RankingModel):
    """Wide&deep whose wide part also sums the dot product of each pair of slots' vectors.

    It takes the inputs and arguments of `WideDeep`. Unlike in the paper, the sum is divided by the
    number of slots less one, so that one learning rate suits any number of slots. Vectors of
    different widths are multiplied over the narrower one's width.

    Returns:
        `[batch, 1]`, or as for `WideDeep`.

    Raises:
        ValueError: There is no wide part, or two arguments do not go together.

    Examples:
        >>> model = tf_ps.models.DeepFM(tf_ps.Table("ads", dim=4, wide=True))
        >>> model(np.ones((2, 26), np.int64)).shape
        TensorShape([2, 1])
    """

    _TOWER = _FactorisationTower
    _NEEDS_VECTORS = True
