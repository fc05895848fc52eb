"""Where the table's ops run, and in which order."""

import itertools
import threading
import weakref
from typing import Any

import tensorflow as tf

from tf_ps.ops import private_api
from tf_ps.table.table import Table

_orders: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def on_cpu() -> Any:
    return tf.device("/CPU:0")


def order_of(table: Table) -> tf.Tensor:
    """A resource that all of this replica's ops on the table share in this trace.

    tf.function runs the ops of one resource in order, and those of different ones side by side.
    Without it, all stateful ops would run one after another.
    """
    graph = private_api.trace(through_control_flow=True)
    if graph is None:
        return _new_resource("eager")
    key = table._placed.id, threading.get_ident()  # each replica traces in a thread of its own
    # By name: a tensor would keep its graph alive.
    names = _orders.setdefault(graph, {})
    if key not in names:
        with graph.as_default(), graph.control_dependencies(None):
            names[key] = _new_resource(str(next(_numbers))).name
    return graph.get_tensor_by_name(names[key])


def _new_resource(name: str) -> tf.Tensor:
    with on_cpu():
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=f"tf_ps_order_{name}")


def check_reachable(table: Table) -> None:
    resolver = tf.distribute.get_strategy().cluster_resolver
    if table.cluster.addresses or resolver is None:
        return
    if sum(map(len, resolver.cluster_spec().as_dict().values())) > 1:
        raise ValueError(
            f"Table '{table.name}' is embedded, so each process of this strategy would train a "
            "copy of its own. Start servers and call tf_ps.connect(...) before making it."
        )
