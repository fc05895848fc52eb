"""The input of the models that `tf-ps train` and job files make."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_ps.data.numeric_features import NumericFeatures
from tf_ps.ops.stock import frozen, lists

_FAR_OUT = 10.0  # standard deviations


@keras.saving.register_keras_serializable("tf_ps")
class SlotFeatures(keras.Layer):
    """Takes a batch's chosen slots, in their order, and treats its numbers as NumericFeatures.

    Args:
        available: `layout.slots`.
        chosen: Some of those.
        numbers: `layout.dense + layout.floats`.
        sequences: `layout.sequences`. Each place in one becomes a slot, so that the tower sees the
            order, and the newest value is always in the last of them.
        scaling: A mean and a standard deviation for each of the log-scaled numbers.
    """

    def __init__(
        self,
        available: Sequence[str],
        chosen: Sequence[str],
        numbers: Sequence[str],
        sequences: Mapping[str, int] | None = None,
        scaling: Sequence[tuple[float, float]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self._lists = tuple(available), tuple(chosen), tuple(numbers)
        self._sequences = tuple((n, size) for n, size in (sequences or {}).items() if n in chosen)
        self._scaling = tuple((mean, scale) for mean, scale in scaling or ())
        self.numeric = NumericFeatures(numbers, name="numeric")
        self.supports_jit = False

    def _places(self) -> list[tuple[str, int | None]]:
        """The column of each slot, and in a sequence its index from the end."""
        lengths = dict(self._sequences)
        return [
            (name, index)
            for name in self._lists[1]
            for index in (range(-lengths[name], 0) if name in lengths else [None])
        ]

    @property
    def columns(self) -> tuple[str, ...]:
        """The `slots`, with each place in a sequence under the name of its column."""
        names = [name for name, _ in self._places()]
        return (*names, *self.slots[len(names) :])

    @property
    def slots(self) -> tuple[str, ...]:
        """The names along axis 1 of the `ids` that it gives."""
        names = (name if i is None else f"{name}[{i}]" for name, i in self._places())
        return (*names, *(f"{name} (buckets)" for name in self.dense))

    @property
    def dense(self) -> tuple[str, ...]:
        return tuple(self._lists[2])

    @property
    def labels(self) -> tuple[int, ...]:
        """For rows to record: the slots' names if all are numbers, or their places in the data."""
        available, _, numbers = self._lists
        named = all(name.isascii() and name.isdigit() and len(name) < 10 for name in available)
        known = {name: int(name) if named else place for place, name in enumerate(available)}
        first_free = max(known.values()) + 1
        return (
            *(known[name] for name, _ in self._places()),
            *range(first_free, first_free + len(numbers)),
        )

    def build(self, input_shape: object) -> None:
        """There is nothing to size."""

    def call(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        available, chosen, _ = self._lists
        x = {name: value for name, value in inputs.items() if name != "text"}
        position = {name: place for place, name in enumerate(available)}
        for name in x.keys() & {"ids", "id_weights"}:
            taken = take_slots(x[name], [position[each] for each in chosen], len(available))
            x[name] = self._spread(taken) if self._sequences else taken
        x = self.numeric(x)
        if self._scaling:
            means, scales = zip(*self._scaling, strict=True)
            x["dense"] = tf.clip_by_value((x["dense"] - means) / scales, -_FAR_OUT, _FAR_OUT)
        return x

    def _spread(self, slots: tf.RaggedTensor) -> tf.RaggedTensor:
        """The values stay as they lie. Only the lists' bounds change."""
        position = {name: place for place, name in enumerate(self._lists[1])}
        places = self._places()
        lengths = tf.reshape(slots.values.row_lengths(), [-1, len(position)])
        lengths = tf.gather(lengths, [position[name] for name, _ in places], axis=1)
        needed = tf.constant([-(index or 0) for _, index in places], lengths.dtype)
        lengths = tf.where(needed > 0, tf.cast(lengths >= needed, lengths.dtype), lengths)
        message = f"A sequence is longer than its limit in {dict(self._sequences)}."
        tf.debugging.assert_equal(
            tf.reduce_sum(lengths), tf.size(slots.flat_values, lengths.dtype), message
        )
        lengths = tf.reshape(lengths, [-1])
        spread = tf.RaggedTensor.from_row_lengths(slots.flat_values, lengths, validate=False)
        return lists.grouped(spread, len(places), validate=False)

    def compute_output_spec(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        x = {name: value for name, value in inputs.items() if name != "text"}
        for name in x.keys() & {"ids", "id_weights"}:
            shape = (x[name].shape[0], len(self._places()), *x[name].shape[2:])
            x[name] = keras.KerasTensor(shape, x[name].dtype, ragged=x[name].ragged)
        return self.numeric(x)

    def get_config(self) -> dict[str, Any]:
        named = zip(("available", "chosen", "numbers"), map(list, self._lists), strict=True)
        scaling = [list(pair) for pair in self._scaling]
        own = {"sequences": dict(self._sequences), "scaling": scaling}
        return {**super().get_config(), **dict(named), **own}


def take_slots(slots: Any, places: list[int], count: int) -> Any:
    """Some of the `count` along axis 1."""
    if slots is None or places == list(range(count)):
        return slots
    if isinstance(slots, tf.SparseTensor):
        pieces = tf.sparse.split(slots, count, axis=1)
        taken = tf.sparse.concat(1, [pieces[place] for place in places])
        taken.set_shape([None, len(places), *slots.shape[2:]])
        return taken
    if not isinstance(slots, tf.RaggedTensor):
        return tf.gather(slots, places, axis=1)
    bags = tf.range(slots.nrows(tf.int64))[:, None] * count + tf.constant(places, tf.int64)
    take = lists.take if frozen.is_exporting() else tf.gather
    return lists.grouped(take(slots.values, tf.reshape(bags, [-1])), len(places), validate=False)
