"""A model as a sparse part, which makes its lookups, and a dense part, which does the rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_ps.compat import keras_graph, private_api, taps
from tf_ps.compat.keras_graph import Key, Node, Values
from tf_ps.graph.placement import on_cpu
from tf_ps.layers.table_layer import Call, call_together, can_share_a_lookup, table_layers
from tf_ps.training.concatenation import find_runs

_stopping: ContextVar[keras.Model | None] = ContextVar("stopping", default=None)


@dataclass(frozen=True)
class Split:
    """The sparse part is the model's own call, within `stopping_at_the_split`."""

    dense: Callable[[Any, bool | None], Any]  # from the activations and `training`
    sparse_layers: list[keras.Layer]
    dense_layers: list[keras.Layer]
    named_device: str | None = None  # of the dense part

    @property
    def device(self) -> str:
        """By name, since a device scope does not reach other threads."""
        made = [weight.value.device for layer in self.dense_layers for weight in layer.weights]
        return self.named_device or (made[0] if made else tf.add(0.0, 0.0).device)


@contextmanager
def stopping_at_the_split(model: keras.Model) -> Iterator[None]:
    token = _stopping.set(model)
    try:
        yield
    finally:
        _stopping.reset(token)


def stops_at_the_split(model: keras.Model) -> bool:
    return _stopping.get() is model


def overrides(model: keras.Model, method: str) -> bool:
    """Whether it is a user's, and not that of Keras or tf_ps."""
    owner = next(cls for cls in type(model).__mro__ if method in vars(cls))
    return owner.__module__.partition(".")[0] not in ("keras", "tf_ps")


class GraphSplit:
    """The split that Keras' graph of a functional model shows.

    The sparse part has the lookups whose ids follow from the inputs, as one op, and what leads to
    them. It also has whatever else is made from ids or strings alone, such as masks.
    """

    def __init__(self, model: keras.Model) -> None:
        self._graph = graph = keras_graph.Graph(model, opens=lambda m: bool(table_layers(m)))
        known: set[Key] = set(graph.inputs)
        early: list[Node] = []
        self._lookups: list[Node] = []
        for node in graph.nodes:
            if not known.issuperset(node.inputs):
                continue
            if can_share_a_lookup(node.operation):
                self._lookups.append(node)
            elif not any(one.trainable_weights or table_layers(one) for one in _layers([node])):
                early.append(node)
                known.update(node.outputs)
        wanted = {key for node in self._lookups for key in node.inputs}
        self._before: list[Node] = []
        for node in reversed(early):
            is_of_ids = not any("float" in tensor.dtype for tensor in node.inputs.values())
            if is_of_ids or wanted.intersection(node.outputs):
                self._before.insert(0, node)
                wanted.update(node.inputs)
        sparse = set(map(id, self._before + self._lookups))
        after = [node for node in graph.nodes if id(node) not in sparse]
        self._runs, self._after = find_runs(graph, self._lookups, after)
        made_after = {key for node in self._after for key in node.outputs}
        used_after = [key for node in self._after for key in node.inputs] + graph.outputs
        self._activations = [key for key in dict.fromkeys(used_after) if key not in made_after]

    @classmethod
    def of(cls, layer: keras.Layer) -> "GraphSplit | None":
        found = cls(layer) if keras_graph.is_plain_graph(layer) else None
        return found if found and found._lookups else None

    def as_split(self) -> Split | None:
        """None if some lookups are left in the dense part: their ids are learnt, or hidden."""
        dense_layers = _layers(self._after)
        if any(map(table_layers, dense_layers)):
            return None
        return Split(self.dense, _layers(self._before + self._lookups), dense_layers)

    def sparse(self, inputs: Any, training: bool | None) -> list[Any]:
        with on_cpu():
            values = self._graph.values_of(inputs)
            _run(self._before, values, training)
            in_runs = {id(chain.lookup) for run in self._runs for chain in run.chains}
            alone = [node for node in self._lookups if id(node) not in in_runs]
            calls = [Call(node.operation, *node.arguments(values)) for node in alone]
            runs = [run.calls(values) for run in self._runs]
            results = call_together([*calls, *runs], training)
            for node, outputs in zip(alone, results, strict=False):
                node.keep(values, outputs)
            for run, (outputs, joined) in zip(self._runs, results[len(alone) :], strict=True):
                run.finish(values, outputs, joined, training)
        return [values[key] for key in self._activations]

    def dense(self, activations: list[Any], training: bool | None) -> Any:
        values = dict(zip(self._activations, activations, strict=True))
        _run(self._after, values, training)
        return self._graph.outputs_in(values)


def call_with_one_lookup(layer: keras.Layer, inputs: Any, training: bool | None) -> Any:
    """`layer(inputs)`. In a functional model, the layers over tables share one lookup."""
    if (graph := GraphSplit.of(layer)) is None:
        return layer(inputs, training=training)
    with keras.name_scope(layer.name), private_api.as_outermost(layer, training):
        outputs = graph.dense(graph.sparse(inputs, training), training)
    taps.passing(layer, keras.tree.flatten(outputs))
    return outputs


def _run(nodes: list[Node], values: Values, training: bool | None) -> None:
    for node in nodes:
        node.run(values, training)


def _layers(nodes: list[Node]) -> list[keras.Layer]:
    operations = {id(node.operation): node.operation for node in nodes}.values()
    return [each for each in operations if isinstance(each, keras.Layer)]
