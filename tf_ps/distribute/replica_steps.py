"""Runs a model's step on the replicas of MirroredStrategy or MultiWorkerMirroredStrategy."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ps.distribute import batch_shares
from tf_ps.distribute.feed import Feed, Shares
from tf_ps.distribute.one_batch import as_one_batch
from tf_ps.ops import private_api, replicas

_replica = threading.local()  # each traces in a thread of its own


def examples_of_all_replicas() -> tf.Tensor | None:
    """In the step that is being run for `fit` or `evaluate`."""
    return getattr(_replica, "examples", None)


def on_replicas(model: Any, step: Callable[[Any], Any]) -> Callable[[Shares], tuple[Any, ...]]:
    """What `step` returns on each replica of this process."""
    strategy = model.distribute_strategy

    def in_replica(data: Any, examples: tf.Tensor) -> Any:
        _replica.examples = examples
        try:
            return step(data)
        finally:
            _replica.examples = None

    def run(parts: list[Any], examples: tf.Tensor) -> tuple[Any, ...]:
        if replicas.is_coordinated(strategy):  # the coordinator itself scores and predicts
            return (step(parts[0]),)
        data = strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group % len(parts)]
        )
        with as_one_batch(model):
            return strategy.experimental_local_results(strategy.run(in_replica, (data, examples)))

    if not model.run_eagerly:
        run = tf.function(run, autograph=False, reduce_retracing=True)
    return lambda shares: run(shares.parts, tf.constant(shares.examples, tf.float32))


def make_function(model: Any, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A train or test function. Its logs are of this process's first replica."""
    run = on_replicas(model, step)

    def function(batches: Any) -> Any:
        if not isinstance(batches, Feed):  # from `train_on_batch` or `test_on_batch`
            strategy = model.distribute_strategy
            logs = run(_shared_out(next(batches), strategy, replicas.workers_of(strategy)))[0]
            return {**logs, **model.get_metrics_result()}
        steps = itertools.islice(batches, model.steps_per_execution)
        return [run(shares)[0] for shares in steps][-1]

    return function


def make_predict_function(model: Any) -> Callable[[Any], Any]:
    """It predicts one batch, all of it in this process."""
    run, strategy = on_replicas(model, model.predict_step), model.distribute_strategy

    def function(batches: Any) -> Any:
        if isinstance(batches, Feed):
            return joined(run(next(batches)))
        return joined(run(_shared_out(batches[0], strategy, replicas.Workers())))

    return function


def joined(outputs: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        return private_api.potentially_ragged_concat(list(parts))

    return tf.nest.map_structure(join, *outputs)


def _shared_out(given: Any, strategy: Any, among: replicas.Workers) -> Shares:
    batch = batch_shares.as_tensors(given)
    local = strategy.num_replicas_in_sync // replicas.workers_of(strategy).size
    mine = range(among.rank * local, (among.rank + 1) * local)
    parts = [batch_shares.share_of(batch, index, among.size * local) for index in mine]
    return Shares(parts, int(batch_shares.examples_in(batch)))
