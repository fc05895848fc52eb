"""The native sums that the stage report reads. cc/base/meters.h lists them."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tf_ps import _native
from tf_ps.compat import private_api
from tf_ps.graph.ids import values_of
from tf_ps.graph.placement import on_cpu
from tf_ps.graph.tracing import tensors_in
from tf_ps.ops.library import native_ops

T = TypeVar("T")

_WITHOUT_EFFECT = "MutexV2", "ReadVariableOp", "VarHandleOp"

# Outside a graph, two ops would cost more than all the rest of the report.
_added_in_python: Counter[str] = Counter()


def read() -> dict[str, int]:
    return {name: value + _added_in_python[name] for name, value in _native.meters().items()}


def add(**amounts: Any) -> None:
    if not tf.executing_eagerly():
        return _add_in_graph(amounts, since=False)
    for meter, amount in amounts.items():
        _added_in_python[meter] += int(amount)


def bytes_in(activations: Any) -> tf.Tensor | int:
    with on_cpu():
        tensors = [values_of(one) for one in tf.nest.flatten(activations) if one is not None]
        return sum(tf.size(one, tf.int64) * one.dtype.size for one in tensors)


def timed(meter: str, work: Callable[[], T], **amounts: Any) -> T:
    """Adds the time until `work` has its results and its effects, and then the `amounts`."""
    if (graph := private_api.trace()) is None:
        begun = time.perf_counter_ns()
        results = work()
        _added_in_python[meter] += time.perf_counter_ns() - begun
        if amounts:
            add(**amounts)
        return results
    with on_cpu():
        start = native_ops.tf_ps_clock()
    earlier = len(graph.get_operations())
    with tf.control_dependencies([start]):
        results = work()
    ops = graph.get_operations()[earlier:]
    effects = [op for op in ops if op.op_def.is_stateful and op.type not in _WITHOUT_EFFECT]
    with tf.control_dependencies([*tensors_in(results), *effects]):
        _add_in_graph({meter: start, **amounts}, since=True)
    return results


def _add_in_graph(amounts: dict[str, Any], since: bool) -> None:
    with on_cpu():
        values = [tf.cast(amount, tf.int64) for amount in amounts.values()]
        native_ops.tf_ps_add_to_meters(values, meters=" ".join(amounts), since=since)
