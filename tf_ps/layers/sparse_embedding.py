"""The embedding layer."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_ps.graph.ids import Ids
from tf_ps.layers import table_config
from tf_ps.layers.feature import Feature, Shape, labels_of, mask_of, outputs_of, shapes_of, specs_of
from tf_ps.layers.table_layer import Groups, SingleTableLayer, allow_flattening, check_declared_ids
from tf_ps.table.table import Table


@keras.saving.register_keras_serializable("tf_ps")
class SparseEmbedding(SingleTableLayer):
    """Looks dense, ragged or sparse ids up in a table, which learns from the gradient.

    Call it as `layer(ids, weights=None)`, with int64 or uint64 ids, and optionally a weight for
    each.

    Args:
        table: The table to look the ids up in.
        combiner: "sum", "mean", "sqrtn" or "max" pools the last axis. Unpooled, padding is masked.
        cvm: Puts the two show and click (CVM) columns before the vector: ln(show+1), and
            ln(click+1) - ln(show+1).
        return_wide: Returns `(deep, wide)`, where `wide` has width 1.
        loss_reduction: "sum" if your own code sums the loss over the batch, which ShowAdagrad must
            know. A compiled loss's `reduction` is seen without it.
        slots: The number of the slot that the ids are from, or one for each place along their axis
            1. Rows record it, `stats` counts by it, and `callbacks.Freeze` goes by it.

    Returns:
        A tensor with the shape of the ids, less a pooled axis, plus a last axis of width `dim`, or
        `2 + dim` with `cvm`. It is ragged only for unpooled ragged ids.

    Raises:
        ValueError: The combiner is unknown, or the table lacks the wide weight or the counts that
            are asked for.
        TypeError: The ids are not integers.

    Examples:
        >>> layer = tf_ps.layers.SparseEmbedding(tf_ps.Table("words", dim=4), combiner="sum")
        >>> layer(tf.ragged.constant([[7, 9], []], tf.int64)).shape
        TensorShape([2, 4])
    """

    def __init__(
        self,
        table: Table,
        combiner: str | None = None,
        cvm: bool = False,
        return_wide: bool = False,
        *,
        loss_reduction: str = "mean",
        slots: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(table, cvm, loss_reduction, **kwargs)
        self.combiner, self.return_wide = combiner, return_wide
        self.slot_labels = labels_of(Feature(table, combiner, cvm, return_wide, slots=slots))
        allow_flattening(self._features())

    def _features(self) -> Sequence[Feature]:
        own = self.table, self.combiner, self.cvm, self.return_wide
        return [Feature(*own, slots=self.slot_labels)]

    def _requests(
        self, ids: Ids, weights: Ids | None = None, training: bool | None = None
    ) -> Groups:
        name, (feature,) = f"Layer '{self.name}'", self._features()
        return [
            [self._request(name, feature, ids, training, weights=weights, features=[self.name])]
        ]

    @tf.autograph.experimental.do_not_convert
    def call(self, ids: Ids, weights: Ids | None = None, training: bool | None = None) -> Any:
        (lines,) = self._look_up(ids, weights, training)
        return outputs_of(self._features()[0], lines, self.compute_dtype)

    def compute_mask(self, ids: Ids, mask: Any = None) -> Any:
        return mask_of(self._features()[0], ids)

    def compute_output_spec(
        self, ids: Ids, weights: Ids | None = None, training: bool | None = None
    ) -> Any:
        check_declared_ids(f"layer '{self.name}'", ids)
        return specs_of(self._features()[0], ids, self.compute_dtype)

    def compute_output_shape(self, ids_shape: Shape) -> Any:
        return shapes_of(self._features()[0], ids_shape)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "table": table_config.describe(self),
            "combiner": self.combiner,
            "cvm": self.cvm,
            "return_wide": self.return_wide,
            "loss_reduction": self.loss_reduction,
            **({"slots": list(self.slot_labels)} if self.slot_labels else {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SparseEmbedding":
        return cls(**{**config, "table": table_config.revive(config["table"])})
