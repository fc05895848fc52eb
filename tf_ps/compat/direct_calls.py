"""Takes batches into a traced function, past TensorFlow's argument handling.

That handling costs about 0.1 ms for each tensor of a batch, which for a model with many inputs can
be a quarter of its step.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.util import structure

from tf_ps.compat.private_api import NoneTensorSpec

_MOST_SHAPES = 1024


def call_flat(traced: Any, tensors: list[tf.Tensor]) -> Any:
    """Calls a concrete function with its arguments as `tf.nest.flatten` lists them, unchecked."""
    return traced._call_flat(tensors, traced.captured_inputs)


class DirectCalls:
    """A train or test function, which traces `step` for the same shapes as Keras' own would.

    `of_keras` is that one. It takes what is not a dataset of plain tensors, one batch at a time.
    """

    def __init__(
        self, model: keras.Model, step: Callable[[Any], Any], of_keras: Callable[[Any], Any]
    ) -> None:
        self._model, self._step, self._of_keras = model, step, of_keras
        self._traces: list[_Traces] = []
        self._last: tuple[Any, _Traces | None] = None, None  # an element spec, and its traces

    def __call__(self, iterator: Any) -> Any:
        is_direct = isinstance(iterator, OwnedIterator) and self._model.steps_per_execution == 1
        if not is_direct or tf.config.functions_run_eagerly():
            return self._of_keras(iterator)
        if iterator.element_spec is not self._last[0]:
            self._last = iterator.element_spec, self._traces_for(iterator.element_spec)
        if (traces := self._last[1]) is None:
            return self._of_keras(iterator)
        try:
            tensors = tf.raw_ops.IteratorGetNext(
                iterator=iterator._iterator_resource,
                output_types=iterator._flat_output_types,
                output_shapes=iterator._flat_output_shapes,
            )
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        return traces.call(tensors)

    def _traces_for(self, spec: Any) -> "_Traces | None":
        if not all(type(one) in (tf.TensorSpec, NoneTensorSpec) for one in tf.nest.flatten(spec)):
            return None
        # Without shapes, so that datasets of other batch sizes share the traces.
        loose = tf.nest.map_structure(
            lambda one: tf.TensorSpec(None, one.dtype) if type(one) is tf.TensorSpec else one, spec
        )
        # By its text: to Python, dicts in another order are equal, and so are all kinds of tuple.
        for traces in self._traces:
            if repr(traces.spec) == repr(loose):
                return traces
        self._traces.append(_Traces(self._model, self._step, loose))
        return self._traces[-1]


class _Traces:
    def __init__(self, model: keras.Model, step: Callable[[Any], Any], spec: Any) -> None:
        @tf.autograph.experimental.do_not_convert
        def one_step(*tensors: tf.Tensor) -> Any:
            batch = structure.from_compatible_tensor_list(spec, list(tensors))
            return model.distribute_strategy.run(step, args=(batch,))

        self.spec, self._function = spec, tf.function(one_step, reduce_retracing=True)
        self._by_shapes: dict[tuple[Any, ...], Any] = {}

    def call(self, tensors: list[tf.Tensor]) -> Any:
        shapes = tuple([tensor._shape_tuple() for tensor in tensors])
        if (traced := self._by_shapes.get(shapes)) is not None:
            return call_flat(traced, tensors)
        logs = self._function(*tensors)
        if len(self._by_shapes) < _MOST_SHAPES:
            self._by_shapes[shapes] = self._function.get_concrete_function(*tensors)
        return logs
