"""The input of a job file's networks."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_ps.data.numeric_features import NumericFeatures


@keras.saving.register_keras_serializable("tf_ps")
class SlotFeatures(keras.Layer):
    """Takes a batch's chosen slots, in their order, and treats its numbers as NumericFeatures.

    Args:
        available: `layout.slots`.
        chosen: Some of those.
        numbers: `layout.dense + layout.floats`.
    """

    def __init__(
        self, available: Sequence[str], chosen: Sequence[str], numbers: Sequence[str], **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self._lists = tuple(available), tuple(chosen), tuple(numbers)
        self.numeric = NumericFeatures(numbers, name="numeric")
        self.supports_jit = False

    @property
    def slots(self) -> tuple[str, ...]:
        """The names along axis 1 of the `ids` that it gives."""
        return (*self._lists[1], *(f"{name} (buckets)" for name in self.dense))

    @property
    def dense(self) -> tuple[str, ...]:
        return tuple(self._lists[2])

    @property
    def labels(self) -> tuple[int, ...]:
        """For rows to record: the slots' names if all are numbers, or their places in the data."""
        available, chosen, numbers = self._lists
        named = all(name.isascii() and name.isdigit() and len(name) < 10 for name in available)
        known = {name: int(name) if named else place for place, name in enumerate(available)}
        first_free = max(known.values()) + 1
        return (*(known[name] for name in chosen), *range(first_free, first_free + len(numbers)))

    def build(self, input_shape: Any) -> None:
        """There is nothing to size."""

    def call(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        available, chosen, _ = self._lists
        x = {name: value for name, value in inputs.items() if name != "text"}
        if tuple(chosen) != tuple(available):
            places = [available.index(name) for name in chosen]
            x |= {
                name: _take(x[name], places, len(available))
                for name in ("ids", "id_weights")
                if name in x
            }
        return self.numeric(x)

    def compute_output_spec(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        x = {name: value for name, value in inputs.items() if name != "text"}
        for name in x.keys() & {"ids", "id_weights"}:
            shape = (x[name].shape[0], len(self._lists[1]), *x[name].shape[2:])
            x[name] = keras.KerasTensor(shape, x[name].dtype, ragged=x[name].ragged)
        return self.numeric(x)

    def get_config(self) -> dict[str, Any]:
        lists = zip(("available", "chosen", "numbers"), map(list, self._lists), strict=True)
        return {**super().get_config(), **dict(lists)}


def _take(slots: Any, places: list[int], count: int) -> Any:
    if not isinstance(slots, tf.RaggedTensor):
        return tf.gather(slots, places, axis=1)
    bags = tf.range(slots.nrows(tf.int64))[:, None] * count + tf.constant(places, tf.int64)
    taken = tf.gather(slots.values, tf.reshape(bags, [-1]))
    return tf.RaggedTensor.from_uniform_row_length(taken, len(places), validate=False)
