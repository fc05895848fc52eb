"""The graph of a functional Keras model, as a flat list of calls that can be run in parts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
from keras.src.models import functional

from tf_ps.compat import taps

Key = tuple[tuple[int, ...], int]  # the calls of nested models that lead to a tensor, and its id
Values = dict[Key, Any]

# Before Keras had a call context for it, a graph passed its own `training` to every layer.
_passing_on = getattr(functional, "operation_fn", lambda operation, **_: operation)


class Node(NamedTuple):
    operation: Any  # a layer, an op of keras.ops, or a function
    inputs: dict[Key, keras.KerasTensor]
    outputs: list[Key]
    arguments: Callable[[Values], tuple[Sequence[Any], dict[str, Any]]]

    def run(self, values: Values, training: bool | None) -> None:
        args, kwargs = self.arguments(values)
        is_layer = isinstance(self.operation, keras.Layer)
        call = _passing_on(self.operation, training=training) if is_layer else self.operation
        self.keep(values, call(*args, **kwargs))

    def keep(self, values: Values, outputs: Any) -> None:
        values.update(zip(self.outputs, keras.tree.flatten(outputs), strict=False))


class Graph:
    """The nested models for which `opens` is true are taken apart too."""

    def __init__(self, model: keras.Model, opens: Callable[[keras.Model], bool]) -> None:
        self._graph, self._opens = graph_of(model), opens
        self.inputs = _keys((), self._graph.inputs)
        self.outputs = _keys((), self._graph.outputs)
        self.nodes = list(self._nodes_of(self._graph, ()))

    def values_of(self, inputs: Any) -> Values:
        return dict(zip(self.inputs, self._graph._standardize_inputs(inputs), strict=False))

    def outputs_in(self, values: Values) -> Any:
        flat = [values[key] for key in self.outputs]
        return functional.unpack_singleton(
            keras.tree.pack_sequence_as(self._graph._outputs_struct, flat)
        )

    def _nodes_of(self, graph: keras.Function, scope: tuple[int, ...]) -> Iterator[Node]:
        for depth in sorted(graph._nodes_by_depth, reverse=True):
            for node in graph._nodes_by_depth[depth]:
                if node.operation and not node.is_input:
                    yield from self._opened(node, scope)

    def _opened(self, node: Any, scope: tuple[int, ...]) -> Iterator[Node]:
        def arguments(values: Values) -> Any:
            return node.arguments.fill_in({key[1]: values[key] for key in inputs})

        layer, inputs = node.operation, _tensors(scope, node.input_tensors)
        outputs, inner = _keys(scope, node.outputs), (*scope, id(node))
        options = keras.tree.flatten(node.arguments.kwargs)
        is_plain = len(node.arguments.args) == 1 and all(each is None for each in options)
        if not (is_plain and is_plain_graph(layer) and self._opens(layer)):
            yield Node(layer, inputs, outputs, arguments)
            return
        graph = graph_of(layer)
        entering = graph._standardize_inputs
        yield Node(entering, inputs, _keys(inner, graph.inputs), lambda v: (arguments(v)[0], {}))
        yield from self._nodes_of(graph, inner)
        results = _keys(inner, graph.outputs)
        leaving, tensors = partial(taps.passing, layer), _tensors(inner, graph.outputs)
        yield Node(leaving, tensors, outputs, lambda v: ([[v[key] for key in results]], {}))


def graph_of(model: keras.Model) -> keras.Function:
    return model._functional if isinstance(model, keras.Sequential) else model


def is_plain_graph(layer: object) -> bool:
    """Whether running its graph is all that a call of it does."""
    if not isinstance(layer, keras.Model) or not isinstance(graph_of(layer), functional.Functional):
        return False
    classes = type(layer).__mro__
    owners = [next(cls for cls in classes if name in vars(cls)) for name in ("call", "__call__")]
    is_ours = all(cls.__module__.partition(".")[0] in ("keras", "tf_ps") for cls in owners)
    return is_ours and taps.own_regularizer(layer) is None


def _keys(scope: tuple[int, ...], tensors: Sequence[keras.KerasTensor]) -> list[Key]:
    return [(scope, id(tensor)) for tensor in tensors]


def _tensors(
    scope: tuple[int, ...], tensors: Sequence[keras.KerasTensor]
) -> dict[Key, keras.KerasTensor]:
    return dict(zip(_keys(scope, tensors), tensors, strict=True))
