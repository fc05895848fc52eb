"""The native sums that the stage report reads. cc/client/meters.h lists them."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tf_ps import _native
from tf_ps.ops.ids import values_of
from tf_ps.ops.library import native_ops
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.tracing import tensors_in

T = TypeVar("T")

# Outside a graph, two ops would cost more than all the rest of the report.
_added_in_python: Counter[str] = Counter()


def read() -> dict[str, int]:
    return {name: value + _added_in_python[name] for name, value in _native.meters().items()}


def add(meter: str, amount: Any) -> None:
    if tf.executing_eagerly():
        _added_in_python[meter] += int(amount)
        return
    with on_cpu():
        native_ops.tf_ps_add_to_meter(tf.cast(amount, tf.int64), meter=meter, since=False)


def count_batch(examples: Any) -> None:
    add("batches", 1)
    add("examples", examples)


def count_crossing(activations: Any) -> None:
    with on_cpu():
        tensors = [values_of(one) for one in tf.nest.flatten(activations) if one is not None]
        add("crossing_bytes", sum(tf.size(one, tf.int64) * one.dtype.size for one in tensors))


def timed(meter: str, work: Callable[[], T]) -> T:
    """Adds the time until the results of `work` are there."""
    if tf.executing_eagerly():
        begun = time.perf_counter_ns()
        results = work()
        add(meter, time.perf_counter_ns() - begun)
        return results
    with on_cpu():
        start = native_ops.tf_ps_clock()
    with tf.control_dependencies([start]):
        results = work()
    with on_cpu(), tf.control_dependencies(tensors_in(results)):
        native_ops.tf_ps_add_to_meter(start, meter=meter, since=True)
    return results
