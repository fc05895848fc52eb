"""Shows a step the outputs of chosen layers.

The one hook that Keras has for a layer's outputs is its activity regulariser, so a tap is one.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from tf_ps.compat.patching import Patch

Seen = dict[str, list[Any]]  # by the layer's name

_state = threading.local()  # each replica traces in a thread of its own


class _Tap:
    def __init__(self, layer: keras.Layer) -> None:
        self.name, self.regularizer = layer.name, layer.activity_regularizer

    def __call__(self, output: Any) -> tf.Tensor:
        show({self.name: [output]})
        if self.regularizer is not None:
            return self.regularizer(output)
        if not hasattr(output, "ndim"):  # which Keras asks of a ragged or sparse output too
            output.ndim = 0
        return tf.zeros([])


def on(layer: keras.Layer) -> Patch:
    return layer, "activity_regularizer", _Tap(layer)


def own_regularizer(layer: keras.Layer) -> Any:
    found = layer.activity_regularizer
    return found.regularizer if isinstance(found, _Tap) else found


def passing(layer: keras.Layer, outputs: list[Any]) -> list[Any]:
    """For the outputs of a model whose layers were run without calling it."""
    if isinstance(layer.activity_regularizer, _Tap):
        show({layer.name: outputs})
    return outputs


def show(seen: Mapping[str, list[Any]]) -> None:
    for name, outputs in seen.items():
        so_far().setdefault(name, []).extend(outputs)


def so_far() -> Seen:
    """Of the innermost `collecting`."""
    seen = getattr(_state, "seen", None)
    return {} if seen is None else seen


@contextmanager
def collecting() -> Iterator[Seen]:
    outer, _state.seen = getattr(_state, "seen", None), {}
    try:
        yield _state.seen
    finally:
        _state.seen = outer
