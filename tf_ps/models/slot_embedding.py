"""All slots of an example, embedded straight into the tower's input."""

from typing import Any

import tensorflow as tf

from tf_ps.layers.table_layer import TableLayer
from tf_ps.ops.filling import fill_lines
from tf_ps.ops.placement import on_cpu
from tf_ps.table.table import Table


class SlotEmbedding(TableLayer):
    """Gives `[batch, slots * width + dense]` and the sum of the wide weights, `[batch, 1]`.

    FillCvm writes the dense features beside the slots, which saves a concatenation of the whole
    input and the slicing of its gradient.
    """

    def __init__(
        self, table: Table, combiner: str, cvm: bool, slots: int | None, **kwargs: Any
    ) -> None:
        super().__init__(table, cvm, "mean", **kwargs)
        self.combiner, self._slots = combiner, slots

    def _slots_of(self, ids: Any) -> tuple[int, bool]:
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

    @tf.autograph.experimental.do_not_convert
    def call(
        self, ids: Any, weights: Any = None, dense: Any = None, training: bool | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with on_cpu():
            slots, pooled = self._slots_of(ids)
            self.slot_labels = self.slot_labels or range(slots)
            extra = None if dense is None else tf.cast(dense, tf.float32)
            combiner = self.combiner if pooled else None
            lines = fill_lines(self._pull(ids, training), combiner, self.cvm, weights, slots, extra)
            return tf.cast(lines[0], self.compute_dtype), lines[1]
