"""Callbacks that look at a step's tensors."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ps.ops import replicas
from tf_ps.ops.ids import values_of
from tf_ps.settings.checks import number
from tf_ps.training.handing_over import hand_over
from tf_ps.training.step_callback import StepCallback, Tensors, names_of

_MARK = "tf_ps.StopOnNaN"


class StopOnNaN(StepCallback):
    """Raises FloatingPointError at NaN or Inf in a named tensor, before the step updates anything.

    A name is "prediction", "loss", "label", "sample_weight", "inputs", an entry of a dict of inputs
    or labels, a layer (its output), or the path of a weight. The first in the list is reported.
    """

    def __init__(self, tensors: str | Sequence[str] = ("prediction", "loss")) -> None:
        super().__init__()
        self.tensors = names_of("tensors", tensors)
        if not self.tensors:
            raise ValueError("`tensors` is empty. Name at least one, such as 'loss'.")

    def _names(self) -> Sequence[str]:
        return self.tensors

    def _watch(self, tensors: Tensors, loss: tf.Tensor) -> tf.Tensor:
        flags = []
        for name in self.tensors:
            values = [values_of(each) for each in tensors[name]]
            floats = [each for each in values if each.dtype.is_floating]
            flags.append(tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in floats]))
        factors = tf.where(tf.stack(flags), 1.0, float("nan"))
        factors = tf.sign(replicas.summed(factors))
        # A factor of 1 that every gradient needs, so that none exists until the checks have passed.
        gate = tf.ones([])
        for place, factor in enumerate(tf.unstack(factors)):
            gate = tf.debugging.check_numerics(gate * factor, f"{_MARK} {place}")
        tensors.checks.append(gate)
        return loss * tf.cast(gate, loss.dtype)

    def _explain(self, error: tf.errors.OpError) -> None:
        if found := re.search(rf"{_MARK}\W+(\d+)", error.message):
            raise FloatingPointError(
                f"'{self.tensors[int(found[1])]}' holds NaN or Inf, so training stopped before "
                "this step's update. Look for them in the inputs, or lower the learning rate."
            ) from None


class Fetch(StepCallback):
    """Calls `handler({name: array})` with a step's values: the first, and then every `seconds`.

    Names are as for StopOnNaN. One with several tensors gives a list; a ragged tensor is `(values,
    offsets)`. The handler runs between steps. Under a strategy the values are one replica's.
    """

    def __init__(
        self,
        tensors: str | Sequence[str],
        handler: Callable[[dict[str, Any]], Any],
        seconds: float = 60,
    ) -> None:
        super().__init__()
        if not callable(handler):
            raise TypeError(f"`handler` must be a function of a dict, but is {handler!r}.")
        self.tensors, self.handler = names_of("tensors", tensors), handler
        self.seconds = number("seconds", seconds, 0)
        self._due = -float("inf")
        self._fetched: dict[str, Any] | None = None

    def _names(self) -> Sequence[str]:
        return self.tensors

    def _watch(self, tensors: Tensors, loss: tf.Tensor) -> tf.Tensor:
        found = {name: tensors[name] for name in self.tensors}
        values = {name: each[0] if len(each) == 1 else each for name, each in found.items()}
        hand_over(values, self._receive, wanted=lambda: time.monotonic() >= self._due)
        return loss

    def _receive(self, values: dict[str, Any]) -> None:
        self._fetched, self._due = values, time.monotonic() + self.seconds

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        values, self._fetched = self._fetched, None
        if values is not None:
            self.handler(values)
