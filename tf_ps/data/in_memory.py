"""Holds a worker's examples in memory, to train on them several times."""

import contextlib
import math
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps.data import packing
from tf_ps.data.batches import to_dataset
from tf_ps.data.examples import Array, Examples, concatenate, in_order
from tf_ps.data.io.tables import Data
from tf_ps.data.layout import Layout
from tf_ps.data.passes import Passes
from tf_ps.jobs.job import Job, current_job


class InMemoryDataset:
    r"""A click log that is held in memory, to shuffle it fully and to read it several times.

    After `preload`, whatever needs the examples waits for them, and raises what reading raised.

    Args:
        files: As for `read`.
        layout: Detected if None.
        **options: The other arguments of `read`, except for `batch_size` and `shuffle_buffer`.

    Examples:
        >>> _ = pathlib.Path("clicks.csv").write_text("click,user,price\n1,ann,2.5\n0,bo,1.5\n")
        >>> examples = tf_ps.data.InMemoryDataset("clicks.csv")
        >>> examples.load()
        >>> examples.shuffle()
        >>> len(list(examples.batches(1)))
        2
    """

    def __init__(self, files: Data, layout: Layout | None = None, **options: Any) -> None:
        self._passes = Passes(files, layout, **options)
        self._loading: Future[Examples | None] | None = None
        self._cancelled = threading.Event()
        self._order: Array | None = None

    @property
    def layout(self) -> Layout:
        """How the files are read."""
        return self._passes.layout

    def preload(self) -> None:
        """Starts to load in the background, unless that has been done."""
        if self._loading is None:
            self._loading, self._cancelled = Future(), threading.Event()
            arguments = (self._loading, self._cancelled, self._passes.next_random())
            threading.Thread(target=self._load, args=arguments, name="tf_ps preload").start()

    def load(self) -> None:
        """Reads the files, and returns when all examples are in memory.

        Raises:
            ValueError: A line is bad.
        """
        self.preload()
        try:
            self._examples()
        except BaseException:
            self.release()
            raise

    def __len__(self) -> int:
        return len(self._examples() or ()) if self._loading else 0

    def shuffle(self) -> None:
        """Puts this worker's examples in a new, uniformly random order."""
        self._order = self._passes.next_random().permutation(len(self._examples() or ()))

    def global_shuffle(self, job: Job | None = None, seed: int | None = None) -> None:
        """Deals the examples of all workers out among them, each to exactly one, in a random order.

        Every worker calls it. They end with nearly equal numbers, and need room for three times
        their examples meanwhile. If it fails, this worker keeps those that it had.

        Args:
            job: By default the job that this process has joined, or else this process alone.
            seed: Decides the order. By default the dataset's own seed does.

        Raises:
            TableError: A worker dies, or a server restarts meanwhile.
        """
        job, examples = job or current_job(), self._examples()
        own_seed = None if seed is None else [seed % 2**64, job.index]
        random = self._passes.next_random() if own_seed is None else np.random.default_rng(own_seed)
        if job.workers > 1:
            order = random.permutation(len(examples or ()))
            # Each starts with itself, so that the odd examples do not all go to the chief.
            hands = [
                order[(to - job.index) % job.workers :: job.workers] for to in range(job.workers)
            ]
            dealt = [
                packing.pack(examples[hand]) if examples and len(hand) else b"" for hand in hands
            ]
            dealt = job.exchange("global shuffle", dealt, timeout=math.inf)
            pieces = [packing.unpack(each) for each in dealt if each]
            examples = concatenate(pieces) if pieces else None
            self._loading = Future()
            self._loading.set_result(examples)
        self._order = random.permutation(len(examples or ()))

    def batches(self, batch_size: int) -> tf.data.Dataset:
        """Makes a dataset of the examples. Each pass has the order of the latest `shuffle`.

        Args:
            batch_size: The number of examples in a batch.

        Returns:
            Batches like those of `read`.
        """
        self._examples()
        return to_dataset(self._in_order, self._passes.spec(), batch_size, self._passes.arrange)

    def _in_order(self) -> Iterable[Examples]:
        examples, order = self._examples(), self._order
        if examples is None:
            return ()
        return in_order(examples, np.arange(len(examples)) if order is None else order)

    def release(self) -> None:
        """Frees the examples, and stops a load in the background."""
        self._cancelled.set()
        self._loading = self._order = None

    def _examples(self) -> Examples | None:
        if self._loading is None:
            raise ValueError("The examples are not in memory. Call load() or preload() first.")
        return self._loading.result()

    def _load(
        self,
        result: "Future[Examples | None]",
        cancelled: threading.Event,
        random: np.random.Generator,
    ) -> None:
        try:
            pieces = []
            with contextlib.closing(self._passes.read(random, mix=False)) as reading:
                for piece in reading:
                    # A daemon thread would be killed within native code when the program ends.
                    if cancelled.is_set() or not threading.main_thread().is_alive():
                        raise ValueError("Loading was stopped.")
                    pieces.append(piece)
            result.set_result(concatenate(pieces) if pieces else None)
        except Exception as error:
            result.set_exception(error)


def examples_of(dataset: InMemoryDataset) -> Iterable[Examples]:
    """In the order of its last shuffle."""
    return dataset._in_order()
