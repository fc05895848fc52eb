"""What passes from one graph, device or process to another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.compat import private_api, taps
from tf_ps.graph.tracing import tensors_in


class Activations(NamedTuple):
    """A layer's outputs, with all that Keras keeps beside them, as a plain nest of tensors."""

    outputs: Any
    notes: list[dict[str, Any]]  # for each output: its mask, and its logits
    losses: list[tf.Tensor]  # that were added in the call
    seen: taps.Seen  # the outputs of layers that callbacks watch

    @classmethod
    def of(
        cls, outputs: Any, losses: Sequence[tf.Tensor] = (), seen: taps.Seen | None = None
    ) -> "Activations":
        notes = [private_api.notes_on(one) for one in tf.nest.flatten(outputs)]
        return cls(outputs, notes, list(losses), seen or {})

    def unpack(self, layer: keras.Layer | None = None) -> Any:
        """The outputs, as they were. The losses are added to `layer`."""
        for output, notes in zip(tf.nest.flatten(self.outputs), self.notes, strict=True):
            for name, note in notes.items():
                setattr(output, name, note)
        if layer is not None:
            keras.Layer.add_loss(layer, self.losses)  # which a functional model refuses
        return self.outputs

    def has_masks(self) -> bool:
        return any(private_api.MASK in notes for notes in self.notes)

    def floats(self) -> list[tf.Tensor]:
        """The tensors that can have a gradient. The losses come last."""
        return [one for one in tensors_in(self[:3]) if one.dtype.is_floating]


def copied(nest: Any, name: str | None = None) -> Any:
    """On the present device. Each tensor is a new one, even if it occurs twice."""
    return tf.nest.map_structure(
        lambda one: None if one is None else tf.identity(one, name), nest, expand_composites=True
    )
