"""Warns when a callback sets the learning rate of a model, which its tables do not follow."""

import warnings
from typing import Any

import keras

from tf_ps.compat import private_api
from tf_ps.ops.step.optimizers import unwrapped
from tf_ps.table.table import Table

_SET_THE_RATE = keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau


def watch(model: keras.Layer | None, table: Table) -> None:
    """Call it when a step of `model` that trains `table` is traced or run."""
    rate = private_api.rate_variable(unwrapped(getattr(model, "optimizer", None)))
    if rate is None:
        return
    if not isinstance(rate.assign, _Assign):
        rate.assign = _Assign(rate)
    rate.assign.tables.setdefault(table, table.optimizer.learning_rate)
    # A scheduler has set the first epoch's rate before the step is traced.
    if any(isinstance(callback, _SET_THE_RATE) for callback in private_api.callbacks_of_fit()):
        rate.assign.warn()


class _Assign:
    """Takes the place of one variable's `assign`, so that watching costs a step nothing."""

    def __init__(self, rate: keras.Variable) -> None:
        self._rate, self._assign, self._has_warned = rate, rate.assign, False
        self.tables: dict[Table, Any] = {}  # with the rate that each had at first

    def __call__(self, value: Any) -> Any:
        if self._has_warned or private_api.trace() or not private_api.is_called_by_a_callback():
            return self._assign(value)
        before, result = float(self._rate.numpy()), self._assign(value)
        if float(self._rate.numpy()) != before:
            self.warn()
        return result

    def warn(self) -> None:
        names = [
            f"'{table.name}'"
            for table, first in self.tables.items()
            if not callable(first) and table.optimizer.learning_rate == first
        ]
        if names and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"A callback sets the learning rate of the model's optimiser, which does not reach "
                f"table {', '.join(names)}. Set `table.learning_rate`, to a schedule or in a "
                "callback.",
                stacklevel=3,
            )
