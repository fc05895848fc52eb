"""Builds layers by tracing a call, which runs nothing and keeps the inputs' dtypes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def build_by_tracing(call: Callable[..., Any], *specs: Any) -> None:
    def outside(create: Any, **arguments: Any) -> Any:
        """tf.function cannot initialise a mirrored variable that is made inside it."""
        with tf.init_scope():
            return create(**arguments)

    def traced(*values: Any) -> None:
        with tf.variable_creator_scope(outside):
            call(*values)

    tf.function(traced, autograph=False).get_concrete_function(*specs)
