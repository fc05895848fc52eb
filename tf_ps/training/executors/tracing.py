"""Traces the pieces of a step ahead of time, so that several threads can call them."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import tensorflow as tf

T = TypeVar("T")


def trace(function: Callable[..., Any], *specs: Any) -> tf.types.experimental.ConcreteFunction:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def specs_of(nest: Any) -> Any:
    def spec(value: Any) -> Any:
        is_spec = value is None or isinstance(value, tf.TypeSpec)
        return value if is_spec else tf.type_spec_from_value(value)

    return tf.nest.map_structure(spec, nest)


class Continuation:
    """A function that is traced inside another, uses its tensors, and runs after it has returned.

    This is how a backward pass is parted from its forward pass, with nothing computed twice. The
    outer function returns `saved`, and a later one hands them back.
    """

    def __init__(self, function: Callable[..., Any], *specs: Any) -> None:
        self.specs, self._function = specs, trace(function, *specs)
        self._captured = list(self._function.captured_inputs)
        self.saved = [one for one in self._captured if tf.is_symbolic_tensor(one)]

    def __call__(self, saved: list[tf.Tensor], *arguments: Any) -> Any:
        """Only while tracing."""
        given = iter(saved)
        self._function.set_external_captures(
            [next(given) if tf.is_symbolic_tensor(one) else one for one in self._captured]
        )
        return self._function(*arguments)


class Traces(Generic[T]):
    """What `make` gives for the specs of a batch. It is made again if a batch does not fit them."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make
        self._latest: tuple[Any, T] | None = None

    def _ready_for(self, data: Any) -> T | None:
        latest = self._latest
        return latest[1] if latest and _fits(latest[0], data) else None

    def of(self, data: Any) -> T:
        if (made := self._ready_for(data)) is None:
            specs = tf.nest.map_structure(_with_any_batch_size, data)
            specs = _widened(self._latest[0], specs) if self._latest else specs
            made = self._make(specs)
            self._latest = specs, made
        return made


def _fits(specs: Any, data: Any) -> bool:
    try:
        tf.nest.assert_same_structure(specs, data)
    except (TypeError, ValueError):
        return False
    return all(
        spec is value if spec is None or value is None else _is_of(spec, value)
        for spec, value in zip(tf.nest.flatten(specs), tf.nest.flatten(data), strict=True)
    )


def _is_of(spec: tf.TypeSpec, value: object) -> bool:
    return isinstance(value, spec.value_type) and spec.is_compatible_with(value)


def _with_any_batch_size(value: Any) -> Any:
    if value is None:
        return None
    shape = [None, *value.shape[1:]] if value.shape.rank else []
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, value.dtype, value.ragged_rank, value.row_splits.dtype)
    kind = tf.SparseTensorSpec if isinstance(value, tf.SparseTensor) else tf.TensorSpec
    return kind(shape, value.dtype)


def _widened(old: Any, new: Any) -> Any:
    def both(one: Any, other: Any) -> Any:
        return (one and other and one.most_specific_common_supertype([other])) or other

    try:
        return tf.nest.map_structure(both, old, new)
    except (TypeError, ValueError):  # another structure
        return new
