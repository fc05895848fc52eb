"""The batches of `fit`, `evaluate` or `predict` under a strategy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.distribute.sync import batch_shares
from tf_ps.distribute.sync.peers import Peers
from tf_ps.ops import meters

_MARKS = 2**24  # so that the squares of 32,768 workers' marks add up in 64 bits


class Shares(NamedTuple):
    """One step's batch."""

    parts: list[Any]  # one for each replica of this process
    examples: tf.Tensor | int  # of all replicas


def is_dataset_function(x: object) -> bool:
    return callable(x) and not hasattr(x, "__getitem__") and not hasattr(x, "__iter__")


class Feed:
    """Hands out each step's shares, until every process is out of data or one wants to stop.

    Args:
        x: A function from a tf.distribute.InputContext to this process's own batches, each for one
            replica; a distributed dataset; or whatever Keras takes, as batches for all replicas.
        alone: This process takes all of `x`, and asks no other.
        options: Those of Keras' data adapters.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        peers: Peers,
        x: Any,
        *,
        alone: bool = False,
        **options: Any,
    ) -> None:
        self._strategy, self._peers, self._alone = strategy, peers, alone or peers.size == 1
        self.wants_stop: Callable[[], bool] = lambda: False
        self.was_stopped = self.ran_out = False
        self._adapter: Any = None
        self._read: Callable[[Any], tuple[list[Any] | None, int]]
        if isinstance(x, tf.distribute.DistributedDataset):
            if any(
                options.get(name) is not None for name in ("y", "sample_weight", "class_weight")
            ):
                raise ValueError("A distributed dataset must bring its own labels and weights.")
            self._dataset, self._read = x, self._read_distributed
        elif is_dataset_function(x):
            context = tf.distribute.InputContext(
                peers.size, peers.rank, strategy.num_replicas_in_sync
            )
            x = x(context)
            self._dataset, self._read = self._adapt(x, options), self._read_own
        else:
            self._dataset, self._read = self._adapt(x, options), self._read_common
            self._split = tf.function(self._shares_of, autograph=False, reduce_retracing=True)
        self.element_spec = private_api.replica_specs(self._dataset.element_spec)
        self._iterator: tf.data.Iterator | None = None
        self._next: Shares | None = None
        self.taken = 0
        self._limit: int | None = None

    def _adapt(self, x: Any, options: dict[str, Any]) -> tf.data.Dataset:
        is_dataset = isinstance(x, tf.data.Dataset)
        shuffle = options.get("shuffle") and not is_dataset
        # Keras would draw another order in each process.
        in_one_order = shuffle and not self._alone and private_api.are_arrays(x)
        self._adapter = private_api.data_adapter(
            x, **{**options, "shuffle": shuffle and not in_one_order}
        )
        dataset = self._adapter.get_tf_dataset()
        if not in_one_order:
            return dataset
        seed = int(self._peers.gather([int(tf.random.uniform([], 1, 2**31, tf.int64))])[0, 0])
        batch_size = self._adapter.batch_size
        examples = self._adapter.num_batches * batch_size
        return dataset.unbatch().shuffle(examples, seed).batch(batch_size)

    @property
    def steps(self) -> int | None:
        """In a pass, if that is known."""
        return self._adapter.num_batches if self._read == self._read_common else None

    def begin(self, limit: int | None) -> None:
        """Starts an epoch. With a `limit` on its steps, it goes on where the last one ended."""
        if self._adapter:
            self._adapter.on_epoch_begin()
        self.taken, self._limit, self.was_stopped, self.ran_out = 0, limit, False, False
        resumes = limit is not None and self._iterator is not None
        if not resumes:
            self._iterator, self._next = iter(self._dataset), None
        elif not self.has_next() and self.ran_out:  # the last epoch ended with the data
            self.begin(limit)

    def rewind(self) -> None:
        self._iterator = None

    def end(self) -> None:
        if self._adapter:
            self._adapter.on_epoch_end()

    def has_next(self) -> bool:
        if self.was_stopped or self.ran_out or self.taken == self._limit:
            return False
        if self._next is None:
            self._next = self._agree(*meters.timed("read", partial(self._read, self._iterator)))
        return self._next is not None

    def stops(self) -> bool:
        """Whether any process wants to, also when there is no more to read."""
        if not self.was_stopped:
            mine = self.wants_stop()
            self.was_stopped = mine if self._alone else bool(self._peers.total([mine])[0])
        return self.was_stopped

    def __iter__(self) -> Iterator[Shares]:
        return self

    def __next__(self) -> Shares:
        if not self.has_next():
            raise StopIteration
        shares, self._next, self.taken = self._next, None, self.taken + 1
        assert shares
        return shares

    def _agree(self, parts: list[Any] | None, mark: int) -> Shares | None:
        examples = sum(int(batch_shares.examples_in(part)) for part in parts or ())
        mark %= _MARKS
        mine = [1, parts is not None, self.wants_stop(), examples, mark, mark**2]
        size, have, stop, count, marks, squares = mine if self._alone else self._peers.total(mine)
        differ = 0 < have < size or size * squares != marks**2  # the marks have a variance
        if self._read == self._read_common and differ:
            raise ValueError(
                f"The workers got different batches at step {self.taken}. Under a synchronous "
                "strategy, each is given the same batches, with the same seed for any shuffle, and "
                "takes its share. To give each its own data, pass a function from a "
                "tf.distribute.InputContext to its dataset."
            )
        self.was_stopped, self.ran_out = bool(stop), not have
        if self.ran_out:
            self._iterator = None
        if self.was_stopped or self.ran_out:
            return None
        parts = parts or []
        for _ in range(self._peers.local_replicas - len(parts)):
            parts.append(batch_shares.empty_batch(self.element_spec))
        return Shares(parts, count)

    def _read_common(self, iterator: tf.data.Iterator) -> tuple[list[Any] | None, int]:
        batch = next(iterator, None)
        if batch is None:
            return None, 0
        if self._alone and self._peers.local_replicas == 1:
            return [batch], 0
        parts, mark = self._split(batch)
        return list(parts), int(mark)

    def _shares_of(self, batch: Any) -> tuple[list[Any], tf.Tensor | int]:
        local, peers = self._peers.local_replicas, self._peers
        first, count = (0, local) if self._alone else (peers.rank * local, peers.size * local)
        parts = [batch_shares.share_of(batch, first + i, count) for i in range(local)]
        return parts, 0 if self._alone else batch_shares.fingerprint(batch)

    def _read_own(self, iterator: tf.data.Iterator) -> tuple[list[Any] | None, int]:
        parts = [next(iterator, None) for _ in range(self._peers.local_replicas)]
        return [part for part in parts if part is not None] or None, 0

    def _read_distributed(
        self, iterator: tf.distribute.DistributedIterator
    ) -> tuple[list[Any] | None, int]:
        batch = next(iterator, None)
        if batch is None:
            return None, 0
        return list(self._strategy.experimental_local_results(batch)), 0
