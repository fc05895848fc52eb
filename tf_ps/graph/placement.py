"""Where the table's ops run, and in which order."""

import contextlib
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.graph import replicas
from tf_ps.jobs.job import current_job
from tf_ps.table.table import Table, placed_of

_orders: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()


def on_cpu() -> AbstractContextManager[object]:
    return tf.device("/CPU:0")


def on(device: str | None) -> AbstractContextManager[object]:
    """None keeps the caller's device, where tf.device(None) would forget it."""
    return contextlib.nullcontext() if device is None else tf.device(device)


def find_device(name: str) -> str:
    """ "/GPU:1" for "gpu:1" or "/device:GPU:1", and "/GPU:0" for "gpu"."""
    present = [short_name(device.name) for device in tf.config.list_logical_devices()]
    wanted = short_name(str(name))
    has_one_gpu = "/GPU:0" in present and "/GPU:1" not in present
    if has_one_gpu and wanted == f"/GPU:{current_job().index}":
        return "/GPU:0"  # a launcher that gives each process a GPU, as Ray does, renumbers it
    if wanted not in present:
        advice = ""
        if wanted.startswith("/GPU") and not any(one.startswith("/GPU") for one in present):
            advice = " A GPU needs its driver and `pip install 'tensorflow[and-cuda]'`."
        listed = ", ".join(one[1:] for one in dict.fromkeys(present))
        raise ValueError(f"There is no device {name!r}. TensorFlow sees {listed}.{advice}")
    return wanted


def short_name(device: str) -> str:
    name = device.upper().rpartition("/")[2].removeprefix("DEVICE:")
    return f"/{name}" if ":" in name else f"/{name}:0"


def refuse_xla(what: str) -> None:
    if private_api.in_xla():
        raise ValueError(
            f"XLA cannot compile {what}. Keras turns XLA on by itself where there is a GPU. "
            "Make the model anew, and pass jit_compile=False to `compile` or to your tf.function."
        )


def order_of(table: Table) -> tf.Tensor:
    """A resource that all of this replica's ops on the table share in this trace.

    tf.function runs the ops of one resource in order, and those of different ones side by side.
    Without it, all stateful ops would run one after another.
    """
    graph = private_api.trace(through_control_flow=True)
    if graph is None:
        return _new_resource()
    refuse_xla(f"table '{table.name}'")
    key = placed_of(table).id, replicas.replica_number()
    # By name: a tensor would keep its graph alive.
    names = _orders.setdefault(graph, {})
    if key not in names:
        with graph.as_default(), graph.control_dependencies(None):
            names[key] = _new_resource().name
    return graph.get_tensor_by_name(names[key])


def orders_of(tables: Sequence[Table]) -> list[tf.Tensor]:
    """For an op on several tables."""
    distinct = {placed_of(table).id: table for table in tables}.values()
    return [order_of(table) for table in distinct]


def _new_resource() -> tf.Tensor:
    # Nothing locks it. A variable's handle would be taken for a weight by loops and by remat.
    with on_cpu():
        return tf.raw_ops.MutexV2()


def check_reachable(table: Table) -> None:
    strategy = tf.distribute.get_strategy()
    resolver = strategy.cluster_resolver  # which ParameterServerStrategy does not show
    tasks = sum(map(len, resolver.cluster_spec().as_dict().values())) if resolver else 1
    several = tasks > 1 or replicas.is_coordinated(strategy)
    if several and not table.cluster.addresses:
        raise ValueError(
            f"Table '{table.name}' is embedded, so each process of this strategy would train a "
            "copy of its own. Start servers and call tf_ps.connect(...) before making it."
        )
