"""Runs a step, or its dense part, on the replicas of a mirrored strategy."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.distribute.sync import batch_shares
from tf_ps.distribute.sync.feed import Feed, Shares
from tf_ps.distribute.sync.one_batch import as_one_batch
from tf_ps.graph import replicas
from tf_ps.ops import meters
from tf_ps.training.executors.local import Executor
from tf_ps.training.step import TrainingStep

if TYPE_CHECKING:
    from tf_ps.training.model import Model

_replica = threading.local()  # each traces in a thread of its own


def batch_sizes() -> tuple[tf.Tensor, tf.Tensor] | None:
    """This replica's and all replicas', in the step that is being run for `fit` or `evaluate`."""
    return getattr(_replica, "sizes", None)


def weighted_by_share(loss: tf.Tensor) -> tf.Tensor:
    """Keras gives each replica's mean the same weight, however many examples it has."""
    count, sizes = tf.distribute.get_strategy().num_replicas_in_sync, batch_sizes()
    if count == 1 or sizes is None:
        return loss
    own, weight = sizes[0], tf.math.divide_no_nan(sizes[0], sizes[1] / count)

    @tf.custom_gradient
    def weighted(value: tf.Tensor) -> Any:
        """Only backward: the logs weigh each replica's loss already."""
        nothing_if_empty = tf.where(own > 0, value, tf.zeros_like(value))
        return nothing_if_empty, lambda gradient: gradient * tf.cast(weight, gradient.dtype)

    return weighted(loss)


def _on_each(
    model: "Model",
    step: Callable[[Any], Any],
    parts: Sequence[Any],
    sizes: Sequence[tf.Tensor],
    examples: tf.Tensor | int,
) -> tuple[Any, ...]:
    """What `step` returns on each replica of this process."""
    strategy = model.distribute_strategy
    if replicas.is_coordinated(strategy):  # the coordinator itself scores and predicts
        return (step(parts[0]),)
    results: list[Any] = [None] * len(parts)

    def in_replica() -> None:
        place = replicas.replica_number() % len(parts)
        _replica.sizes = tf.cast(sizes[place], tf.float32), examples
        try:
            results[place] = step(parts[place])
        finally:
            _replica.sizes = None

    with as_one_batch(model):
        strategy.run(in_replica)
    return tuple(results)


def on_replicas(model: "Model", step: Callable[[Any], Any]) -> Callable[[Shares], tuple[Any, ...]]:
    def run(parts: list[Any], examples: tf.Tensor) -> tuple[Any, ...]:
        return _on_each(model, step, parts, list(map(batch_shares.examples_in, parts)), examples)

    if not model.run_eagerly:
        run = tf.function(run, autograph=False, reduce_retracing=True)
    return lambda shares: run(shares.parts, tf.constant(shares.examples, tf.float32))


class ReplicaExecutor(Executor):
    """Each replica has a lookup of its own, and all share one update."""

    # Workers agree on each batch through the collectives that their dense steps use.
    reads_in_a_thread = False

    def __init__(self, step: TrainingStep) -> None:
        super().__init__(step)
        self.device = None  # the strategy places the dense step

    def has_next(self, iterator: Any) -> bool:
        return not isinstance(iterator, Feed) or iterator.has_next()

    def read(self, iterator: Any) -> Shares:
        shares = _next_shares(iterator, self.step.model.distribute_strategy)
        return shares._replace(examples=tf.constant(shares.examples, tf.float32))

    def _on_each(self, function: Callable[[Any], Any], parts: Sequence[Any], *sizes: Any) -> Any:
        return _on_each(self.step.model, function, parts, *sizes)


def _next_shares(batches: Any, strategy: tf.distribute.Strategy) -> Shares:
    if isinstance(batches, Feed):
        return next(batches)
    # From `train_on_batch` or `test_on_batch`.
    return _shared_out(next(batches), strategy, replicas.workers_of(strategy))


def make_function(model: "Model", step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A train or test function. Its logs are of this process's first replica."""
    run = on_replicas(model, step)

    def timed(shares: Shares) -> Any:
        return meters.timed("step", lambda: run(shares)[0], batches=1, examples=shares.examples)

    def function(batches: Any) -> Any:
        if not isinstance(batches, Feed):
            logs = run(_next_shares(batches, model.distribute_strategy))[0]
            return {**logs, **model.get_metrics_result()}
        return list(map(timed, itertools.islice(batches, model.steps_per_execution)))[-1]

    return function


def make_predict_function(model: "Model") -> Callable[[Any], Any]:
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


def _shared_out(given: Any, strategy: tf.distribute.Strategy, among: replicas.Workers) -> Shares:
    batch = batch_shares.as_tensors(given)
    local = strategy.num_replicas_in_sync // replicas.workers_of(strategy).size
    mine = range(among.rank * local, (among.rank + 1) * local)
    parts = [batch_shares.share_of(batch, index, among.size * local) for index in mine]
    return Shares(parts, int(batch_shares.examples_in(batch)))
