"""The pulls of one lookup, which share their tensors. cc/ops/pack.h has the layout."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ps.ops.pulling import Pulled


class Pack(NamedTuple):
    """Counts, slots and gradients for it lie as its keys and rows do."""

    keys: tf.Tensor
    generations: tf.Tensor  # one for each pull
    places: tf.Tensor | None = None  # None if it is just one pull

    @classmethod
    def of(cls, pulled: Pulled) -> "Pack":
        return cls(pulled.keys, pulled.epoch)

    @property
    def pulls(self) -> int:
        return 1 if self.places is None else self.places.shape[0]

    def places_input(self) -> tf.Tensor:
        return tf.zeros([0], tf.int64) if self.places is None else self.places

    def keys_of(self, pull: int) -> tf.Tensor:
        if self.places is None:
            return self.keys
        first, count, _, _ = tf.unstack(self.places[pull], 4)
        return self.keys[first : first + count]


def rows_of(rows: tf.Tensor, places: tf.Tensor, pull: int) -> tf.Tensor:
    _, count, first, width = tf.unstack(places[pull], 4)
    return tf.reshape(rows[first : first + count * width], [count, width])


def lines_of(numbers: Sequence[Sequence[int]]) -> str:
    """As an op's attribute."""
    return "\n".join(" ".join(str(int(number)) for number in line) for line in numbers)
