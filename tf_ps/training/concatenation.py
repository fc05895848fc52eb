"""Lets a lookup write its layers' vectors straight into the `Concatenate` that they lead to.

TensorFlow would copy them all once more each way, which can take a quarter of a step.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.compat import private_api, taps
from tf_ps.compat.keras_graph import Graph, Key, Node, Values
from tf_ps.layers.sparse_embedding import SparseEmbedding
from tf_ps.layers.table_layer import Call, Neighbours


class Chain(NamedTuple):
    """The calls that make one input of a `Concatenate`."""

    lookup: Node
    flattens: tuple[Node, ...] = ()

    @property
    def output(self) -> Key:
        return (self.lookup, *self.flattens)[-1].outputs[0]


class Run(NamedTuple):
    """Neighbouring inputs of a `Concatenate`. The first one's key comes to stand for them all."""

    layer: keras.layers.Concatenate
    chains: list[Chain]
    extra: Key | None = None  # an input of the model, which follows them

    def calls(self, values: Values) -> Neighbours:
        nodes = [chain.lookup for chain in self.chains]
        calls = [Call(node.operation, *node.arguments(values)) for node in nodes]
        return Neighbours(calls, self.extra and _without_gradient(values[self.extra]))

    def finish(
        self, values: Values, outputs: list[Any], joined: tf.Tensor | None, training: bool | None
    ) -> None:
        """After the lookups. Each layer is still called, for its mask and for whoever watches."""
        for chain, own in zip(self.chains, outputs, strict=True):
            chain.lookup.keep(values, own)
            for flatten in chain.flattens:
                flatten.run(values, training)
        parts = [values[chain.output] for chain in self.chains]
        parts += [values[self.extra]] if self.extra else []
        dtype = self.layer.compute_dtype
        if joined is None:
            joined = keras.ops.concatenate([keras.ops.cast(part, dtype) for part in parts], -1)
        elif self.extra:
            joined = _ending_in(joined, parts[-1])
        joined = keras.ops.cast(joined, dtype)
        masks = [private_api.notes_on(part).get(private_api.MASK) for part in parts]
        if known := [mask for mask in masks if mask is not None]:
            # Keras widens each mask to its input, so those are given as one column each.
            columns = [tf.zeros([tf.shape(known[0])[0], 1], tf.bool)] * len(masks)
            setattr(joined, private_api.MASK, self.layer.compute_mask(columns, masks))
        values[self.chains[0].output] = joined


def find_runs(
    graph: Graph, lookups: Sequence[Node], after: Sequence[Node]
) -> tuple[list[Run], list[Node]]:
    """The runs, and what is left to do `after` them."""
    uses = Counter([*graph.outputs, *(key for node in after for key in node.inputs)])
    chains = {
        node.outputs[0]: Chain(node)
        for node in lookups
        if isinstance(node.operation, SparseEmbedding) and not _is_regularized(node)
    }
    runs: list[Run] = []
    left = []

    def ends_a_chain(node: Node, key: Key) -> bool:
        is_only_use = key in chains and uses[key] == 1
        return is_only_use and node.inputs[key].dtype == node.operation.compute_dtype

    def ends_in_an_input(node: Node, keys: list[Key]) -> bool:
        *others, last = keys
        is_input = last in graph.inputs and node.inputs[last].dtype == "float32"
        return is_input and all(ends_a_chain(node, key) for key in others)

    for node in after:
        if _is_flatten(node) and ends_a_chain(node, key := next(iter(node.inputs))):
            chains[node.outputs[0]] = chains[key]._replace(flattens=(*chains[key].flattens, node))
        keys, kept = _joined_by(node), []
        if len(keys) > 1 and ends_in_an_input(node, keys):
            runs.append(Run(node.operation, [chains[key] for key in keys[:-1]], keys[-1]))
            kept = keys[:1]
        else:
            for is_chain, neighbours in groupby(keys, partial(ends_a_chain, node)):
                first, *others = neighbours
                if is_chain and others:
                    runs.append(Run(node.operation, [chains[key] for key in (first, *others)]))
                kept += [first] if is_chain else [first, *others]
        left.append(node if kept == keys else _joining(node, kept))
    moved = {id(node) for run in runs for chain in run.chains for node in chain.flattens}
    return runs, [node for node in left if id(node) not in moved]


def _without_gradient(extra: Any) -> Any:
    return tf.stop_gradient(extra) if isinstance(extra, tf.Tensor) else extra


@tf.custom_gradient
def _ending_in(joined: tf.Tensor, extra: tf.Tensor) -> Any:
    """Gives `extra` its gradient without the lookup, whose own gradient trains its tables."""

    def backward(gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return gradient, tf.convert_to_tensor(gradient)[:, -extra.shape[1] :]

    return tf.identity(joined), backward


def _is_regularized(node: Node) -> bool:
    """Such a layer must have a tensor of its own, or its loss would train a whole run."""
    return taps.own_regularizer(node.operation) is not None


def _is_flatten(node: Node) -> bool:
    layer = node.operation
    is_plain = type(layer) is keras.layers.Flatten and len(node.inputs) == 1
    return is_plain and layer.data_format == "channels_last" and not _is_regularized(node)


def _joined_by(node: Node) -> list[Key]:
    """In order, if it is a `Concatenate` of distinct matrices side by side."""
    layer = node.operation
    if type(layer) is not keras.layers.Concatenate or _is_regularized(node):
        return []
    args, kwargs = node.arguments({key: key for key in node.inputs})
    is_plain = len(args) == 1 and not kwargs and len(args[0]) == len(node.inputs)
    is_of_matrices = all(len(tensor.shape) == 2 for tensor in node.inputs.values())
    return list(args[0]) if is_plain and is_of_matrices and layer.axis in (-1, 1) else []


def _joining(node: Node, keys: list[Key]) -> Node:
    operation = node.operation if len(keys) > 1 else partial(taps.passing, node.operation)
    inputs = {key: node.inputs[key] for key in keys}
    return Node(operation, inputs, node.outputs, lambda v: ([[v[key] for key in keys]], {}))
