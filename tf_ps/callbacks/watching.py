"""Callbacks that look at a step's tensors."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from tf_ps.callbacks.step_callback import StepCallback, names_of
from tf_ps.callbacks.step_outputs import send_to_python
from tf_ps.config.checks import number
from tf_ps.training.hooks import Watched


class StopOnNaN(StepCallback):
    """Stops `fit` at NaN or Inf in a named tensor, before the step updates anything.

    Args:
        tensors: "prediction", "loss", "label", "sample_weight", "inputs", an entry of a dict of
            inputs or labels, a layer (its output), or the path of a weight. The first in the list
            that is not finite is reported.

    Raises:
        ValueError: No tensor is named.
        FloatingPointError: From `fit`, when one is not finite.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> stop = tf_ps.callbacks.StopOnNaN("label")
        >>> try:
        ...     model.fit(ids, labels * np.nan, verbose=0, callbacks=[stop])
        ... except FloatingPointError:
        ...     len(table)
        0
    """

    def __init__(self, tensors: str | Sequence[str] = ("prediction", "loss")) -> None:
        super().__init__()
        self.tensors = names_of("tensors", tensors)
        if not self.tensors:
            raise ValueError("`tensors` is empty. Name at least one, such as 'loss'.")

    def _checked(self) -> Sequence[str]:
        return self.tensors


class Fetch(StepCallback):
    """Hands a step's values to a function: those of the first step, and then at intervals.

    The function runs between steps. Under a strategy the values are one replica's.

    Args:
        tensors: Named as for StopOnNaN. A name with several tensors gives a list, and a ragged
            tensor is `(values, offsets)`.
        handler: Is called with `{name: array}`.
        seconds: The time between two calls.

    Raises:
        TypeError: `handler` is not a function.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> fetch = tf_ps.callbacks.Fetch("prediction", lambda got: print(got["prediction"].shape))
        >>> history = model.fit(ids, labels, verbose=0, callbacks=[fetch])
        (2, 1)
    """

    _calls_python = True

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

    def _watched(self) -> Sequence[str]:
        return self.tensors

    def _observe(self, watched: Watched) -> None:
        found = {name: watched[name] for name in self.tensors}
        values = {name: each[0] if len(each) == 1 else each for name, each in found.items()}
        send_to_python(values, self._receive, wanted=lambda: time.monotonic() >= self._due)

    def _receive(self, values: dict[str, Any]) -> None:
        self._fetched, self._due = values, time.monotonic() + self.seconds

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        values, self._fetched = self._fetched, None
        if values is not None:
            self.handler(values)

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        self.on_train_batch_end(0)  # in a pipeline, the values can come after their step
