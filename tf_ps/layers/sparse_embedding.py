"""The embedding layer."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_ps.layers import table_config
from tf_ps.layers.not_padding import NotPadding
from tf_ps.layers.table_layer import TableLayer
from tf_ps.ops.filling import check_combiner, fill_cvm
from tf_ps.ops.slots import check_labels
from tf_ps.table.table import Table

_FLATTENS_A_MASK = r"Layer '.*' \(of type (Flatten|Reshape)\) was passed an input with a mask"


@keras.saving.register_keras_serializable("tf_ps")
class SparseEmbedding(TableLayer):
    """Looks dense, ragged or sparse ids up in a table, which learns from the gradient.

    >>> layer = SparseEmbedding(Table("words", dim=4), combiner="sum")
    >>> layer(tf.ragged.constant([[7, 9], []], tf.int64)).shape
    TensorShape([2, 4])

    Call it as `layer(ids, weights=None)`. The output has the shape of the ids, less a pooled axis,
    plus one of width `dim`, or `2 + dim` with `cvm`. It is ragged only for unpooled ragged ids.

    Args:
        combiner: "sum", "mean" or "sqrtn" pools the last axis. Unpooled, padding is masked.
        cvm: Puts ln(show+1) and ln(click+1) - ln(show+1) before the vector.
        return_wide: Returns `(deep, wide)`, where `wide` has width 1.
        loss_reduction: "sum" if your own code sums the loss over the batch, which ShowAdagrad must
            know. A compiled loss's `reduction` is seen without it.
        slots: The number of the slot that the ids are from, or one for each place along their axis
            1. Rows record it, `stats` counts by it, and `callbacks.Freeze` goes by it.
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
        check_combiner(combiner)
        if return_wide and not table.wide:
            raise ValueError(f"`return_wide` needs Table('{table.name}', ..., wide=True).")
        self.combiner, self.return_wide = combiner, return_wide
        self.slot_labels = None if slots is None else check_labels(slots)
        if not combiner and table.padding_id is not None:
            # Padding reads as zeros, so nothing is lost with its mask there.
            warnings.filterwarnings("ignore", _FLATTENS_A_MASK, UserWarning, r"keras\.")

    @tf.autograph.experimental.do_not_convert
    def call(self, ids: Any, weights: Any = None, training: bool | None = None) -> Any:
        filled = fill_cvm(self._pull(ids, training), self.combiner, cvm=self.cvm, weights=weights)
        return self._outputs(*(x if x is None else tf.cast(x, self.compute_dtype) for x in filled))

    def _outputs(self, deep: Any, wide: Any) -> Any:
        return (deep, wide) if self.return_wide else deep

    def compute_mask(self, ids: Any, mask: Any = None) -> Any:
        if self.combiner or self.table.padding_id is None:
            return None
        uneven = isinstance(ids, tf.RaggedTensor | tf.SparseTensor)
        if uneven or (isinstance(ids, keras.KerasTensor) and (ids.ragged or ids.sparse)):
            return None
        present = NotPadding(self.table.padding_id)(ids)
        return self._outputs(present, present)

    def compute_output_spec(self, ids: Any, weights: Any = None, training: Any = None) -> Any:
        if ids.dtype == "int32":
            warnings.warn(
                f"The ids of layer '{self.name}' are int32, which cuts larger ones short without a "
                'word. Declare the input with dtype="int64".',
                stacklevel=2,
            )
        ragged = ids.ragged and not self.combiner
        deep, wide = (
            keras.KerasTensor(shape, self.compute_dtype, ragged=ragged)
            for shape in self._shapes(ids.shape)
        )
        return self._outputs(deep, wide)

    def compute_output_shape(self, ids_shape: Any) -> Any:
        return self._outputs(*self._shapes(ids_shape))

    def _shapes(self, ids_shape: Any) -> list[tuple[int | None, ...]]:
        shape = ids_shape[:-1] if self.combiner else ids_shape
        return [(*shape, width) for width in (2 * self.cvm + self.table.dim, 1)]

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
