"""tf_ps.Feature."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_ps.graph.ids import Ids, arrange
from tf_ps.graph.placement import on_cpu
from tf_ps.layers.not_padding import NotPadding
from tf_ps.ops.filling import check_combiner
from tf_ps.ops.lookup import Lines
from tf_ps.ops.slots import check_labels
from tf_ps.table.table import Table, settings_of

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Feature:
    """How one input of an `EmbeddingCollection` is looked up: what one `SparseEmbedding` does.

    Args:
        table: The table to look the ids up in. Features may share one.
        combiner: "sum", "mean", "sqrtn" or "max" pools the last axis. Without one, ids `[batch]`
            give `[batch, dim]`, and a sequence keeps its axis and has its padding masked. "max"
            takes no weights.
        cvm: Puts the two show and click (CVM) columns before the vector: ln(show+1), and
            ln(click+1) - ln(show+1).
        return_wide: The feature's output is `(deep, wide)`, where `wide` has width 1.
        slots: The number of the slot that the ids are from, or one for each place along their axis
            1. Rows record it, `stats` counts by it, and `callbacks.Freeze` goes by it.

    Raises:
        TypeError: `table` is not a Table.
        ValueError: The combiner is unknown, or `return_wide` is asked of a table that is not wide,
            or `cvm` of one without counts.

    Examples:
        >>> history = tf_ps.Feature(tf_ps.Table("items", dim=8), combiner="mean")
        >>> layer = tf_ps.layers.EmbeddingCollection({"history": history})
        >>> layer({"history": np.array([[7, 9, 0]])})["history"].shape
        TensorShape([1, 8])
    """

    table: Table
    combiner: str | None = None
    cvm: bool = False
    return_wide: bool = False
    _: KW_ONLY
    slots: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.table, Table):
            raise TypeError(f"`table` must be a tf_ps.Table, but is {self.table!r}.")
        check_combiner(self.combiner)
        if self.return_wide and not self.table.wide:
            raise ValueError(f"`return_wide` needs Table('{self.table.name}', ..., wide=True).")
        if self.cvm:
            settings_of(self.table).check_counts("`cvm`")
        if self.slots is not None:
            object.__setattr__(self, "slots", check_labels(self.slots))


def labels_of(feature: Feature) -> tuple[int, ...] | None:
    return None if feature.slots is None else check_labels(feature.slots)


def outputs_of(feature: Feature, lines: Lines, dtype: str) -> Any:
    """The lines of its request, in the shape of its ids."""
    ids, pooled = lines.requests[0].ids, feature.combiner is not None
    parts = (lines.deep, *lines.wide)[: 1 + feature.return_wide]
    with on_cpu():
        shaped = [arrange(ids, part, pooled) for part in parts]
    return _packed(feature, [tf.cast(part, dtype) for part in shaped])


def mask_of(feature: Feature, ids: Ids) -> tf.Tensor | None:
    if feature.combiner or feature.table.padding_id is None:
        return None
    uneven = isinstance(ids, tf.RaggedTensor | tf.SparseTensor)
    if uneven or (isinstance(ids, keras.KerasTensor) and (ids.ragged or ids.sparse)):
        return None
    return _packed(feature, [NotPadding(feature.table.padding_id)(ids)] * 2)


def shapes_of(feature: Feature, ids_shape: Shape) -> Any:
    return _packed(feature, _shapes(feature, ids_shape))


def specs_of(feature: Feature, ids: keras.KerasTensor, dtype: str) -> Any:
    ragged = ids.ragged and not feature.combiner
    shapes = _shapes(feature, ids.shape)
    return _packed(feature, [keras.KerasTensor(shape, dtype, ragged=ragged) for shape in shapes])


def _shapes(feature: Feature, ids_shape: Shape) -> list[Shape]:
    shape = ids_shape[:-1] if feature.combiner else ids_shape
    return [(*shape, width) for width in (2 * feature.cvm + feature.table.dim, 1)]


def _packed(feature: Feature, deep_and_wide: Sequence[Any]) -> Any:
    return tuple(deep_and_wide) if feature.return_wide else deep_and_wide[0]
