"""Lets a lookup write its layers' vectors straight into the `Concatenate` that they lead to.

TensorFlow would copy them all once more each way, which with many features is a third of a step.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_ps.compat import private_api, taps
from tf_ps.compat.keras_graph import Key, Node, Values
from tf_ps.layers.sparse_embedding import SparseEmbedding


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

    def finish(self, values: Values, joined: tf.Tensor | None, training: bool | None) -> None:
        """After the lookups. Each layer is still called, for its mask and for whoever watches."""
        for chain in self.chains:
            for flatten in chain.flattens:
                flatten.run(values, training)
        parts = [values[chain.output] for chain in self.chains]
        if joined is None:
            joined = keras.ops.concatenate(parts, -1)
        joined = keras.ops.cast(joined, self.layer.compute_dtype)
        masks = [private_api.notes_on(part).get(private_api.MASK) for part in parts]
        if known := [mask for mask in masks if mask is not None]:
            # Keras widens each mask to its input, so those are given as one column each.
            columns = [tf.zeros([tf.shape(known[0])[0], 1], tf.bool)] * len(masks)
            setattr(joined, private_api.MASK, self.layer.compute_mask(columns, masks))
        values[self.chains[0].output] = joined


def find_runs(
    lookups: Sequence[Node], after: Sequence[Node], outputs: Sequence[Key]
) -> tuple[list[Run], list[Node]]:
    """The runs, and what is left to do `after` them."""
    uses = Counter([*outputs, *(key for node in after for key in node.inputs)])
    chains = {
        node.outputs[0]: Chain(node)
        for node in lookups
        if isinstance(node.operation, SparseEmbedding) and len(node.outputs) == 1
    }
    runs: list[Run] = []
    left = []

    def ends_a_chain(node: Node, key: Key) -> bool:
        is_only_use = key in chains and uses[key] == 1
        return is_only_use and node.inputs[key].dtype == node.operation.compute_dtype

    for node in after:
        keys = _joined_by(node)
        if _is_flatten(node) and ends_a_chain(node, key := next(iter(node.inputs))):
            chains[node.outputs[0]] = chains[key]._replace(flattens=(*chains[key].flattens, node))
        kept = []
        for is_chain, neighbours in groupby(keys, partial(ends_a_chain, node)):
            first, *others = neighbours
            if is_chain and others:
                runs.append(Run(node.operation, [chains[key] for key in (first, *others)]))
            kept += [first] if is_chain else [first, *others]
        left.append(node if kept == keys else _joining(node, kept))
    moved = {id(node) for run in runs for chain in run.chains for node in chain.flattens}
    return runs, [node for node in left if id(node) not in moved]


def _is_flatten(node: Node) -> bool:
    layer = node.operation
    is_plain = type(layer) is keras.layers.Flatten and len(node.inputs) == 1
    return is_plain and layer.data_format == "channels_last"


def _joined_by(node: Node) -> list[Key]:
    """In order, if it is a `Concatenate` of distinct matrices side by side."""
    layer = node.operation
    if type(layer) is not keras.layers.Concatenate or taps.own_regularizer(layer) is not None:
        return []
    args, kwargs = node.arguments({key: key for key in node.inputs})
    is_plain = len(args) == 1 and not kwargs and len(args[0]) == len(node.inputs)
    is_of_matrices = all(len(tensor.shape) == 2 for tensor in node.inputs.values())
    return list(args[0]) if is_plain and is_of_matrices and layer.axis in (-1, 1) else []


def _joining(node: Node, keys: list[Key]) -> Node:
    operation = node.operation if len(keys) > 1 else partial(taps.passing, node.operation)
    inputs = {key: node.inputs[key] for key in keys}
    return Node(operation, inputs, node.outputs, lambda v: ([[v[key] for key in keys]], {}))
