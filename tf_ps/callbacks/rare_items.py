"""Instance weights for rarely shown items."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_ps.callbacks.step_callback import StepCallback
from tf_ps.config.checks import integer, number
from tf_ps.graph.ids import as_ids, size_of_axis, splits_by, values_of
from tf_ps.graph.placement import on_cpu
from tf_ps.ops.pulling import pull
from tf_ps.table.table import Table


class WeighRareItems(StepCallback):
    """Raises the loss of examples whose item has had fewer than `threshold` shows.

    With s shows, the weight becomes `max(weight, ln(e + ratio * (threshold - s) / threshold))`. An
    example without an item keeps its weight, and one with several goes by the rarest. Shows, clicks
    and metrics are not affected.

    Args:
        table: The table that counts the items' shows.
        item: The place of the item's slot along axis 1 of the ids (`x["ids"]`, or `x`), or a
            function from `x` to the items' keys.
        threshold: The number of shows from which an item is no longer rare.
        ratio: How much more an unseen item weighs, in the formula above.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> rare = tf_ps.callbacks.WeighRareItems(table, item=1, threshold=1000, ratio=20)
        >>> history = model.fit(ids, labels, verbose=0, callbacks=[rare])
        >>> round(history.history["loss"][0] / np.log(2).item())  # ln(e + 20) times the usual
        3
    """

    def __init__(
        self, table: Table, item: int | Callable[[Any], Any], *, threshold: float, ratio: float
    ) -> None:
        super().__init__()
        self.table, self.item = table, item if callable(item) else integer("item", item, 0, 2**31)
        self.threshold = number("threshold", threshold, 0, open_="(")
        self.ratio = number("ratio", ratio, 0)

    def _weigh(self, x: Any, sample_weight: Any) -> Any:
        with on_cpu():
            shows = self._fewest_shows(as_ids(self._items(x)))
            lack = tf.maximum(self.threshold - shows, 0) / self.threshold
            raised = tf.where(shows < self.threshold, tf.math.log(math.e + self.ratio * lack), 0.0)

            def weigh(weight: tf.Tensor | None) -> tf.Tensor:
                weight = tf.ones_like(raised) if weight is None else tf.cast(weight, tf.float32)
                return tf.maximum(weight, tf.reshape(raised, [-1, *[1] * (weight.shape.rank - 1)]))

            return tf.nest.map_structure(weigh, sample_weight)

    def _items(self, x: Any) -> Any:
        if callable(self.item):
            return self.item(x)
        ids = x.get("ids") if isinstance(x, Mapping) else tf.nest.flatten(x)[0]
        if ids is None or ids.shape.rank < 2 or self.item >= (ids.shape[1] or math.inf):
            raise ValueError(
                f"The inputs have no ids with a slot {self.item} along axis 1. Give `item` as a "
                "function of the inputs."
            )
        if isinstance(ids, tf.SparseTensor):
            return tf.sparse.retain(ids, tf.equal(ids.indices[:, 1], self.item))
        return ids[:, self.item : self.item + 1]

    def _fewest_shows(self, ids: Any) -> tf.Tensor:
        pulled = pull(self.table, ids, training=False, counts=True)
        # Padding has the index -1, and so reads the threshold.
        shows = tf.concat([[self.threshold], pulled.rows[:, 0]], 0)
        each = tf.gather(shows, values_of(pulled.index) + 1)
        if isinstance(ids, tf.Tensor):
            return tf.reduce_min(each, list(range(1, ids.shape.rank)))
        examples = tf.ragged.row_splits_to_segment_ids(splits_by(ids, 1))
        return tf.math.unsorted_segment_min(tf.reshape(each, [-1]), examples, size_of_axis(ids, 0))
