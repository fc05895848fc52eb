"""The deep and cross network, version 2 (Wang et al., 2021)."""

from typing import Any

import keras
import tensorflow as tf

from tf_ps.config.checks import integer
from tf_ps.models.ranking_model import RankingModel
from tf_ps.models.tower import Tower


class _CrossTower(Tower):
    def __init__(
        self, *args: Any, cross_layers: int = 3, cross_rank: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._depth = integer("cross_layers", cross_layers, 1, 64)
        self._rank = None if cross_rank is None else integer("cross_rank", cross_rank, 1, 2**20)

    def build(self, input_shape: Any) -> None:
        def dense(size: int, name: str, **options: Any) -> keras.Layer:
            return keras.layers.Dense(size, dtype=self.dtype_policy, name=name, **options)

        depth, rank = range(self._depth), self._rank
        self.cross = [dense(input_shape["deep"][-1], f"cross_{i}") for i in depth]
        self.projections = [dense(rank, f"down_{i}", use_bias=False) for i in depth] if rank else []

    def _beside(self, x: tf.Tensor) -> list[tf.Tensor]:
        crossed = x
        for i, layer in enumerate(self.cross):
            crossed += x * layer(self.projections[i](crossed) if self.projections else crossed)
        return [crossed]


@keras.saving.register_keras_serializable("tf_ps")
class DCN(RankingModel):
    """Deep & Cross Network version 2: cross layers, `x0 * (W x + b) + x`, beside the hidden ones.

    It takes the inputs and arguments of `WideDeep`, and two more. It needs no wide part, and uses
    one if there is one.

    Args:
        cross_layers: How many; by default 3. Each raises the degree of the crosses by one.
        cross_rank: Makes each `W` a product of two matrices of this rank, for many slots.

    Returns:
        `[batch, 1]`, or as for `WideDeep`.

    Raises:
        ValueError: A number is out of range, or two arguments do not go together.

    Examples:
        >>> model = tf_ps.models.DCN(tf_ps.Table("ads", dim=4), cross_layers=2)
        >>> model(np.ones((2, 26), np.int64)).shape
        TensorShape([2, 1])
    """

    _TOWER = _CrossTower
    _NEEDS_WIDE = False
    _TOWER_ARGUMENTS = ("cross_layers", "cross_rank")
