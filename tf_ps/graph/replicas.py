"""What the strategy in force means for a step."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

T = TypeVar("T")
R = TypeVar("R")


class Workers(NamedTuple):
    """The processes that step together. The fields are the Push op's attributes."""

    group: int = 0
    rank: int = 0
    size: int = 1


def workers_of(strategy: tf.distribute.Strategy) -> Workers:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return Workers()
    resolver = strategy.cluster_resolver
    tasks = resolver.cluster_spec().as_dict()
    chiefs, others = tasks.get("chief", []), tasks.get("worker", [])
    if len(chiefs + others) <= 1 or resolver.task_type not in ("chief", "worker"):
        return Workers()
    # No two jobs that run at the same time have the same addresses.
    digest = hashlib.sha256(json.dumps(chiefs + others).encode()).digest()
    rank = resolver.task_id + (len(chiefs) if resolver.task_type == "worker" else 0)
    return Workers(int.from_bytes(digest[:7], "little") + 1, rank, len(chiefs + others))


def is_coordinated(strategy: tf.distribute.Strategy) -> bool:
    """Whether steps run in other processes, each on its own."""
    return isinstance(strategy, tf.distribute.ParameterServerStrategy)


def replica_number() -> int:
    """0 outside a replica."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return 0
    return int(tf.get_static_value(context.replica_id_in_sync_group) or 0)


def once_for_process(work: Callable[[Sequence[T]], R], mine: T) -> R:
    """Calls `work` once, on what each of this process's replicas passes as `mine`.

    `mine` must not be a nest, which TensorFlow would take apart.
    """
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == workers_of(context.strategy).size:
        return work([mine])
    return context.merge_call(
        lambda strategy, each: work(strategy.experimental_local_results(each)), (mine,)
    )


def summed(value: tf.Tensor) -> tf.Tensor:
    """Over all replicas of a synchronous strategy."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return value
    return context.all_reduce(tf.distribute.ReduceOp.SUM, value)
