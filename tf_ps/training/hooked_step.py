"""Hooks for a step that is not tf_ps's: Keras' own, or a user's."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_ps.compat import private_api, taps
from tf_ps.compat.patching import patched
from tf_ps.graph.tracing import build_by_tracing
from tf_ps.ops import meters
from tf_ps.training.batch import Batch
from tf_ps.training.hooks import Hooks

Step = Callable[[Any], Any]


def at_the_loss(model: keras.Model, hooks: Hooks) -> Step:
    """The model's `train_step`, with the hooks at its call of `compute_loss`.

    The step runs on a view: an instance of a subclass, which shares all of the model's state.
    """
    reached = []

    def compute_loss(
        self: Any,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        **more: Any,
    ) -> tf.Tensor:
        weight = hooks.weigh(x, sample_weight)
        loss = type(model).compute_loss(self, x=x, y=y, y_pred=y_pred, sample_weight=weight, **more)
        watched = hooks.collect(
            Batch(x, y, sample_weight, weight, None), y_pred, loss, taps.so_far()
        )
        hooks.observe(watched)
        reached.append(True)
        for gate in hooks.check(watched):
            # Weight decay and the count of steps need no gradient, but a write waits for a read.
            with tf.control_dependencies([gate]):
                for variable in (*model.trainable_variables, *model.optimizer.variables):
                    tf.convert_to_tensor(variable)
            loss *= tf.cast(gate, loss.dtype)
        return loss

    cls = type(model)
    own = {"compute_loss": compute_loss, "__module__": __name__}
    view: Any = object.__new__(type(cls.__name__, (cls,), own))
    object.__setattr__(view, "__dict__", vars(model))

    def step(data: Any) -> Any:
        with taps.collecting():
            logs = view.train_step(data)
        if not reached and (needy := [hook for hook in hooks.all if not hook._times_steps]):
            raise ValueError(
                f"{type(needy[0]).__name__} needs a `train_step` that gets its loss from "
                "`self.compute_loss`."
            )
        return logs

    return step


class HookedFunction:
    """A train function of one graph, which is made and called with its hooks installed."""

    def __init__(self, hooks: Hooks, step: Step, make: Callable[[Step], Any]) -> None:
        self.hooks = hooks
        self._iterators: tuple[Any, Any] = None, None  # as given, and as passed on
        # A strategy's loop times its own steps.
        self._is_timed = hooks.times_steps and not getattr(hooks.model, "_has_strategy", False)
        # XLA cannot hand values to Python, and drops assertions.
        with patched([(hooks.model, private_api.JIT_FLAG, False)]):
            self.inner = make(_timed(step, hooks) if self._is_timed else step)

    def __call__(self, iterator: Any) -> Any:
        if self._iterators[0] is not iterator:
            self._build(iterator)
            self._iterators = iterator, _TimedIterator(iterator) if self._is_timed else iterator
        with self.hooks.installed(), self.hooks.explaining():
            return self.inner(self._iterators[1])

    def _build(self, iterator: Any) -> None:
        """Layers must exist to be hooked, and the optimiser must know the frozen weights too."""
        model = self.hooks.model
        is_plain = isinstance(iterator, tf.data.Iterator)  # under a strategy, it is built already
        if is_plain and not private_api.is_fully_built(model):
            spec = keras.utils.unpack_x_y_sample_weight(iterator.element_spec)[0]
            build_by_tracing(lambda x: model(x, training=False), spec)
        if model.optimizer is not None and not model.optimizer.built:
            with model.distribute_strategy.scope():
                model.optimizer.build(model.trainable_variables)


def _timed(step: Step, hooks: Hooks) -> Step:
    def timed(data: Any) -> Any:
        for hook in hooks.all if private_api.trace() else ():
            hook._on_trace()
        return meters.timed("step", lambda: step(data), batches=1, examples=Batch.of(data).examples)

    return timed


class _TimedIterator(tf.experimental.ExtensionType):
    """Takes an iterator's place in Keras' train function, which may read within its graph."""

    inner: tf.data.Iterator

    def get_next_as_optional(self) -> Any:
        return meters.timed("read", self.inner.get_next_as_optional)


tf.data.Iterator.register(_TimedIterator)
