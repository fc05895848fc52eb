"""Traces calls, and looks into what a trace takes and makes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def build_by_tracing(call: Callable[..., object], *specs: Any) -> None:
    """Builds layers by tracing a call, which runs nothing and keeps the inputs' dtypes."""

    def outside(create: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        """tf.function cannot initialise a mirrored variable that is made inside it."""
        if tf.is_symbolic_tensor(arguments.get("initial_value")):
            return create(**arguments)  # only tf.function can compute that value
        with tf.init_scope():
            return create(**arguments)

    def traced(*values: Any) -> None:
        with tf.variable_creator_scope(outside):
            call(*values)

    tf.function(traced, autograph=False).get_concrete_function(*specs)


def tensors_in(nest: Any) -> list[tf.Tensor]:
    """Or their specs. Ragged and sparse ones are taken apart, and None is left out."""
    return [one for one in tf.nest.flatten(nest, expand_composites=True) if one is not None]


def op_types_in(graph: tf.Graph) -> set[str]:
    """Also in its branches, loops and nested functions."""
    whole = graph.as_graph_def()
    bodies = whole.node, *(function.node_def for function in whole.library.function)
    return {node.op for body in bodies for node in body}
