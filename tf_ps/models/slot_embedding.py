"""All slots of an example, embedded straight into the tower's input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_ps.layers.feature import Feature
from tf_ps.layers.table_layer import Groups, SingleTableLayer
from tf_ps.ops.ids import Ids
from tf_ps.ops.placement import on_cpu
from tf_ps.table.table import Table


class SlotEmbedding(SingleTableLayer):
    """Gives `[batch, slots * width + dense]` and the sum of the wide weights, `[batch, 1]`.

    The op writes the dense features beside the slots, which saves a concatenation of the whole
    input and the slicing of its gradient.
    """

    def __init__(
        self, table: Table, combiner: str, cvm: bool, slots: int | None, **kwargs: Any
    ) -> None:
        super().__init__(table, cvm, "mean", **kwargs)
        self.combiner, self._slots = combiner, slots
        self.slot_labels: Sequence[int] | None = None

    def _slots_of(self, ids: Ids) -> tuple[int, bool]:
        """The number of slots, and whether each is a list of ids."""
        shape = tuple(ids.shape)
        if len(shape) == 2 and self._slots == 1:
            return 1, True
        fits = len(shape) == 3 or (len(shape) == 2 and isinstance(ids, tf.Tensor))
        if not fits or not (slots := shape[1] or self._slots):
            raise ValueError(
                f"The ids must have shape [batch, slots] or [batch, slots, ids], but have {shape}. "
                "Give the number of slots as `slots=`, which is 1 for one list of ids an example."
            )
        if shape[1] is None:
            ragged = isinstance(ids, tf.RaggedTensor)
            found = tf.cast(ids.row_lengths() if ragged else tf.shape(ids)[1], tf.int32)
            tf.debugging.assert_equal(found, slots, f"Every example must have {slots} slots.")
        return slots, len(shape) == 3

    def _features(self) -> Sequence[Feature]:
        return [Feature(self.table, self.combiner, self.cvm, slots=self.slot_labels)]

    def _requests(
        self,
        ids: Ids,
        weights: Any = None,
        dense: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> Groups:
        with on_cpu():
            slots, pooled = self._slots_of(ids)
            extra = None if dense is None else tf.cast(dense, tf.float32)
        self.slot_labels = self.slot_labels or range(slots)
        feature = replace(self._features()[0], combiner=self.combiner if pooled else None)
        more = {"weights": weights, "slots": slots, "extra": extra}
        return [[self._request(f"Layer '{self.name}'", feature, ids, training, **more)]]

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        ids: Ids,
        weights: Any = None,
        dense: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        (lines,) = self._look_up(ids, weights, dense, training)
        with on_cpu():
            return tf.cast(lines.deep, self.compute_dtype), lines.wide[0]
