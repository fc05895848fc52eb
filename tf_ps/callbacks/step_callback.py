"""The base of the callbacks that take part in the training step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras

from tf_ps.compat import private_api
from tf_ps.graph.replicas import is_coordinated
from tf_ps.training.hooked_step import HookedFunction, at_the_loss
from tf_ps.training.hooks import Hook, Hooks, remembered
from tf_ps.training.train_function import has_hook


class StepCallback(keras.callbacks.Callback, Hook):
    """A tf_ps.Model reads its hooks in `fit`. Any other is lent a train function for each call.

    A subclass that overrides `on_train_begin` or `on_train_batch_begin` must call these.
    """

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        if self._calls_python and is_coordinated(self.model.distribute_strategy):
            raise ValueError(
                f"{type(self).__name__} cannot follow steps that ParameterServerStrategy runs in "
                "other processes. Use asynchronous workers, or a mirrored strategy."
            )

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        if has_hook(model := self.model, self):
            return
        own: Any = vars(model)
        if not isinstance(own["train_function"], _NextCall):
            own["train_function"] = _NextCall(model, own["train_function"])
        own["train_function"].callbacks[self] = None


class _NextCall:
    """Stands in for one call only, since a `fit` that fails tells its callbacks nothing."""

    def __init__(self, model: keras.Model, plain: Any) -> None:
        self._model, self._plain = model, plain
        self.callbacks: dict[StepCallback, None] = {}

    def __call__(self, iterator: Any) -> Any:
        model, callbacks = self._model, list(self.callbacks)
        vars(model)["train_function"] = self._plain

        def make() -> HookedFunction:
            hooks = Hooks(model, callbacks)
            make_function = partial(private_api.make_function, model)
            return HookedFunction(hooks, at_the_loss(model, hooks), make_function)

        return remembered(model, self._plain, callbacks, make)(iterator)


def names_of(what: str, names: str | Sequence[str]) -> tuple[str, ...]:
    listed = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"`{what}` must be names, but is {names!r}.")
    return listed
