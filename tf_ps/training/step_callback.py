"""Callbacks that take part in the training step itself, and not only between steps.

Keras hands a callback no tensors. So for a `fit` with such callbacks, the model gets a second train
function, traced while they are hooked in. The hooks are in place only within a call of that
function, so the model is as it was after `fit` ends or fails.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tf_ps.data.layout import listing
from tf_ps.layers.table_layer import dense_variables
from tf_ps.ops import private_api
from tf_ps.ops.patching import Patch, patched
from tf_ps.ops.replicas import is_coordinated
from tf_ps.ops.tracing import build_by_tracing


@dataclass
class Tensors:
    """What one replica's step has computed, by the names that users give."""

    model: keras.Model
    named: dict[str, Any] = field(default_factory=dict)
    calls: dict[tuple[int, str], list[Any]] = field(default_factory=dict)  # by layer and method
    checks: list[tf.Tensor] = field(default_factory=list)  # that the optimiser must wait for

    def __getitem__(self, name: str) -> list[Any]:
        layers = [layer for layer in private_api.all_layers(self.model) if layer.name == name]
        found = self.named.get(name)
        if found is None:
            found = [self.results(layer, "call") for layer in layers]
        if flat := [each for each in tf.nest.flatten(found) if each is not None]:
            return flat
        if weights := weights_named(self.model, name):
            return [tf.convert_to_tensor(weight) for weight in weights]
        given = [name for name, value in self.named.items() if value is not None]
        others = [layer.name for layer in private_api.all_layers(self.model)[1:]]
        raise ValueError(
            f"This step has no tensor {name!r}. Name one of {listing(given)}; a layer that it "
            f"calls ({listing(others)}); or the path of a weight."
        )

    def results(self, layer: keras.Layer, method: str) -> list[Any]:
        return self.calls.get((id(layer), method), [])


def weights_named(model: keras.Model, name: str) -> list[Any]:
    """Those whose path ends in `name`, or has it as a layer."""
    return [w for w in dense_variables(model) if f"/{name}/" in f"/{w.path}/"]


class StepCallback(keras.callbacks.Callback):
    """A subclass that overrides `on_train_begin` or `on_train_batch_begin` must call these."""

    _needs_loss = True

    def __init__(self) -> None:
        super().__init__()
        self._variants: dict[int, _Variant] = {}  # by model

    def _tapped(self, model: keras.Model) -> Sequence[tuple[keras.Layer, str]]:
        """The methods whose results it needs."""
        names = self._names()
        return [(layer, "call") for layer in private_api.all_layers(model) if layer.name in names]

    def _names(self) -> Sequence[str]:
        return ()

    def _reaches_layers(self, model: keras.Model) -> bool:
        return any(method == "call" for _, method in self._tapped(model))

    def _changes(self, model: keras.Model) -> Callable[[], Iterable[Patch]]:
        """Gives what is in place while the step is traced, or runs eagerly."""
        return tuple

    def _explain(self, error: tf.errors.OpError) -> None:
        """May raise a clearer error in place of one from the step."""

    def _around(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return step

    def _feeds(self, iterator: Any) -> Any:
        return iterator

    def _weigh(self, x: Any, sample_weight: Any) -> Any:
        return sample_weight

    def _watch(self, tensors: Tensors, loss: tf.Tensor) -> tf.Tensor:
        """Runs between the forward and the backward pass."""
        return loss

    def on_train_begin(self, logs: Any = None) -> None:
        if is_coordinated(self.model.distribute_strategy):
            raise ValueError(
                f"{type(self).__name__} cannot follow steps that ParameterServerStrategy runs in "
                "other processes. Use asynchronous workers, or a mirrored strategy."
            )

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        own: Any = vars(model := self.model)
        if not isinstance(own["train_function"], _NextCall):
            own["train_function"] = _NextCall(model, own["train_function"])
        own["train_function"].callbacks[self] = None


class _NextCall:
    """Stands in for one call of a model's train function."""

    def __init__(self, model: keras.Model, plain: Any) -> None:
        self._model, self._plain = model, plain
        self.callbacks: dict[StepCallback, None] = {}

    def __call__(self, iterator: Any) -> Any:
        model, callbacks = self._model, list(self.callbacks)
        vars(model)["train_function"] = self._plain
        variant = callbacks[0]._variants.get(id(model))
        if variant is None or (variant.plain, variant.callbacks) != (self._plain, callbacks):
            _build(model, iterator)
            variant = callbacks[0]._variants[id(model)] = _Variant(model, callbacks)
        return variant(iterator)


class _Variant:
    def __init__(self, model: keras.Model, callbacks: list[StepCallback]) -> None:
        self.model, self.callbacks, self.plain = model, callbacks, model.train_function
        self._replica = threading.local()  # each traces in a thread of its own
        self._changes = [callback._changes(model) for callback in callbacks]
        taps = {(id(on), name): on for each in callbacks for on, name in each._tapped(model)}
        self._hooks: list[Patch] = [
            (on, name, self._tap(on, name)) for (_, name), on in taps.items()
        ]
        step = self._step(model.train_step)
        for callback in callbacks:
            step = callback._around(step)
        self._hooks += [
            (model, "compute_loss", self._loss(model.compute_loss)),
            (model.optimizer, "apply", self._after_watching(model.optimizer.apply)),
        ]
        # XLA cannot hand values to Python, drops assertions, and keeps a tower's first trace.
        if any(callback._reaches_layers(model) for callback in callbacks):
            self._hooks.append((model, "_compiled_tower", None))
        # Around the step, hooking costs nothing once that is traced. But replicas' traces
        # interleave, and the first to end would unhook the others.
        is_alone = model.distribute_strategy.num_replicas_in_sync == 1
        step = self._hooked(step) if is_alone else step
        afresh = {"train_step": step, "train_function": None, private_api.JIT_FLAG: False}
        with patched((model, name, value) for name, value in afresh.items()):
            model.make_train_function(force=True)
            made = model.train_function
        self._function = made if is_alone else self._hooked(made)

    def __call__(self, iterator: Any) -> Any:
        for callback in self.callbacks:
            iterator = callback._feeds(iterator)
        try:
            return self._function(iterator)
        except tf.errors.OpError as error:
            for callback in self.callbacks:
                callback._explain(error)
            raise

    def _hooked(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def hooked(argument: Any) -> Any:
            with patched(self._patches()):
                return function(argument)

        return hooked

    def _patches(self) -> Iterator[Patch]:
        """One by one, so that a callback's changes can build on those of the one before."""
        yield from self._hooks
        for change in self._changes:
            yield from change()

    def _tap(self, layer: keras.Layer, name: str) -> Any:
        method = getattr(layer, name)

        def tapped(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if tensors := getattr(self._replica, "tensors", None):
                tensors.calls.setdefault((id(layer), name), []).append(result)
            return result

        return tapped

    def _step(self, train_step: Any) -> Any:
        def step(data: Any) -> Any:
            tensors = self._replica.tensors = Tensors(self.model)
            try:
                logs = train_step(data)
            finally:
                self._replica.tensors = None
            if not tensors.named and (needy := [c for c in self.callbacks if c._needs_loss]):
                raise ValueError(
                    f"{type(needy[0]).__name__} needs a `train_step` that gets its loss "
                    "from `self.compute_loss`."
                )
            return logs

        return step

    def _loss(self, compute_loss: Any) -> Any:
        def loss_of(
            x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, **more: Any
        ) -> tf.Tensor:
            for callback in self.callbacks:
                sample_weight = callback._weigh(x, sample_weight)
            loss = compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, **more)
            tensors = self._replica.tensors
            tensors.named = {
                **{k: v for part in (x, y) if isinstance(part, Mapping) for k, v in part.items()},
                "inputs": x,
                "label": y,
                "prediction": y_pred,
                "sample_weight": sample_weight,
                "loss": loss,
            }
            for callback in self.callbacks:
                loss = callback._watch(tensors, loss)
            return loss

        return loss_of

    def _after_watching(self, apply: Any) -> Any:
        """Weight decay and the count of steps need no gradient, and would not wait for a check."""

        def later(*args: Any, **kwargs: Any) -> Any:
            with tf.control_dependencies(self._replica.tensors.checks):
                return apply(*args, **kwargs)

        return later


def _build(model: keras.Model, iterator: Any) -> None:
    """Layers must exist to be hooked, and the optimiser must know the weights that are frozen."""
    is_plain = isinstance(iterator, tf.data.Iterator)  # under a strategy, Keras has built it
    if is_plain and not private_api.is_fully_built(model):
        spec = keras.utils.unpack_x_y_sample_weight(iterator.element_spec)[0]
        build_by_tracing(lambda x: model(x, training=False), spec)
    if model.optimizer is not None and not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)


def names_of(what: str, names: str | Sequence[str]) -> tuple[str, ...]:
    listed = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"`{what}` must be names, but is {names!r}.")
    return listed
