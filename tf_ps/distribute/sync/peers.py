"""What the processes of a synchronous strategy settle among themselves, outside the step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.errors import TableError
from tf_ps.graph.replicas import workers_of
from tf_ps.jobs.job import current_job
from tf_ps.jobs.roster_watch import await_losses
from tf_ps.ops import all_reduce

_LOST = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class Peers:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        _, self.rank, self.size = workers_of(strategy)
        self.local_replicas = strategy.num_replicas_in_sync // self.size
        self._total = (
            all_reduce.summed
            if all_reduce.spans(strategy)
            else _summing_over(strategy, self.local_replicas)
        )

    def gather(self, values: Sequence[int]) -> NDArray[np.int64]:
        """A row for each process. It waits for them all."""
        rows = np.zeros((self.size, len(values)), np.int64)
        rows[self.rank] = values
        return np.reshape(self.total(rows.ravel().tolist()), rows.shape)

    def total(self, values: Sequence[int]) -> list[int]:
        """The sums over all processes, which it waits for.

        Where TensorFlow's ring adds them, up to eight numbers are one chunk. Each process then
        sends two messages, and not two for every other process.
        """
        mine = np.array(values, np.int64)
        return (mine if self.size == 1 else self._total(tf.constant(mine)).numpy()).tolist()

    def take_from_chief(self, variables: Sequence[keras.Variable]) -> None:
        """Gives every replica the values of the chief's first."""
        if self.local_replicas > 1:
            for variable in variables:
                if not variable.trainable:
                    variable.assign(variable.numpy())
        if self.size == 1 or not variables:
            return
        arrays = [np.asarray(variable.numpy(), np.float64) for variable in variables]
        flat = np.concatenate([array.reshape(-1) for array in arrays])
        if len(sizes := set(self.gather([len(flat)])[:, 0].tolist())) > 1:
            raise ValueError(f"The workers' models differ: they have {sorted(sizes)} values.")
        chiefs = self._total(tf.constant(flat if self.rank == 0 else np.zeros_like(flat))).numpy()
        pieces = np.split(chiefs, np.cumsum([array.size for array in arrays]))
        for variable, own, piece in zip(variables, arrays, pieces, strict=False):
            if not np.array_equal(own.reshape(-1), piece):
                variable.assign(tf.cast(piece.reshape(own.shape), variable.dtype))

    @contextmanager
    def explaining_losses(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            is_loss = isinstance(error, _LOST) or "Collective ops is aborted" in error.message
            if self.size == 1 or not is_loss or "table server" in error.message:
                raise
            raise TableError(
                f"Synchronous training cannot go on: {_who_is_gone()}. Start the whole job again; "
                "with keras.callbacks.BackupAndRestore it resumes from its backup."
            ) from error


@functools.cache  # or each `fit` and `evaluate` would trace it again
def _summing_over(
    strategy: tf.distribute.Strategy, local_replicas: int
) -> Callable[[tf.Tensor], tf.Tensor]:
    def total(values: tf.Tensor) -> tf.Tensor:
        def from_replica() -> tf.Tensor:
            context = tf.distribute.get_replica_context()
            is_first = tf.equal(context.replica_id_in_sync_group % local_replicas, 0)
            return context.all_reduce("sum", values * tf.cast(is_first, values.dtype))

        return strategy.experimental_local_results(strategy.run(from_replica))[0]

    return tf.function(total, autograph=False, reduce_retracing=True)


def _who_is_gone() -> str:
    with suppress(TableError):
        if gone := await_losses(current_job()):
            return f"worker {', '.join(map(str, gone))} died or failed"
    return "another worker died or failed"
