"""Waits for, loads and shuffles the next pass while the present one trains."""

import hashlib
import json
import logging
import math
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import tensorflow as tf

from tf_ps.data.batches import to_dataset
from tf_ps.data.examples import Examples
from tf_ps.data.in_memory import InMemoryDataset, examples_of
from tf_ps.data.passes import batch_spec
from tf_ps.jobs.job import Job
from tf_ps.online.input.sources import Arrival, Awaited, Source
from tf_ps.releases.schedule import Late, Pass, Schedule

logger = logging.getLogger("tf_ps")


@dataclass
class Loaded:
    datasets: dict[str, InMemoryDataset]  # by source; one without files has none
    missing: list[str]
    seconds: float

    def release(self) -> None:
        while self.datasets:
            self.datasets.popitem()[1].release()


class Feed:
    def __init__(
        self,
        sources: Mapping[str, Source],
        schedule: Schedule,
        late: Late,
        seed: int,
        job: Job,
        stopping: threading.Event,
    ) -> None:
        self._sources, self._schedule, self._late, self._seed = sources, schedule, late, seed
        self._job, self._stopping = job, stopping
        self._coming: Future[Loaded | None] | None = None
        self._current: Loaded | None = None

    def batches(self, name: str, batch_size: int) -> tf.data.Dataset:
        """Of whichever pass is the current one: TensorFlow never frees all of a dataset."""

        def one_pass() -> Iterable[Examples]:
            dataset = self._current.datasets.get(name) if self._current else None
            return () if dataset is None else examples_of(dataset)

        source = self._sources[name]
        return to_dataset(one_pass, batch_spec(source.layout, **source.options), batch_size)

    def prepare(self, at: Pass) -> None:
        coming = self._coming = Future[Loaded | None]()

        def work() -> None:
            try:
                coming.set_result(self._load(at))
            except BaseException as error:
                coming.set_exception(error)

        # A daemon, since it may wait for workers that an error here has left behind.
        threading.Thread(target=work, name="tf_ps online feed", daemon=True).start()

    def take(self) -> Loaded | None:
        """The prepared pass, or None on every worker if one was told to stop before it landed."""
        assert self._coming
        self._current = self._coming.result()
        self._coming = None
        return self._current

    def give_up(self) -> None:
        """Once every worker is stopping. What went wrong with a later pass is then no news."""
        if self._coming is not None and self._coming.exception() is None:
            self.take()
        if self._current is not None:
            self._current.release()

    def _load(self, at: Pass) -> Loaded | None:
        if (arrival := self._wait(at)) is None:
            return None
        self._warn_of_overlooked_data(at)
        job, start, datasets = self._job, time.monotonic(), {}
        for name, files in arrival.files.items():
            if not files:
                continue
            source, text = self._sources[name], f"{self._seed}/{name}/{at.day_name}/{at.number}"
            seed = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
            dataset = datasets[name] = InMemoryDataset(
                files,
                source.layout,
                seed=seed,
                worker=job.index,
                workers=job.workers,
                storage_options=source.storage_options,
                may_be_empty=True,
                **source.options,
            )
            dataset.load()
            dataset.global_shuffle(job, seed)
        return Loaded(datasets, arrival.missing, time.monotonic() - start)

    def _warn_of_overlooked_data(self, at: Pass) -> None:
        for source in self._sources.values() if self._job.is_chief else ():
            if folder := source._overlooked(self._schedule, at):
                logger.warning(
                    "No pass reads %s. `split_minutes` is %d, but must be the time that one "
                    "folder covers; `splits_per_pass` makes passes longer.",
                    folder,
                    self._schedule.split_minutes,
                )

    def _wait(self, at: Pass) -> Arrival | None:
        """The chief looks, so that all workers have the same files."""
        awaited = Awaited(self._sources, self._schedule, self._late, at)
        while True:
            stopping = self._stopping.is_set()
            arrival = awaited.look() if self._job.is_chief and not stopping else None
            said = json.dumps([stopping, arrival]).encode()
            heard = [*map(json.loads, self._job.gather("online data", said, timeout=math.inf))]
            if any(stop for stop, _ in heard):
                return None
            if heard[0][1]:
                return Arrival(*heard[0][1])
            self._stopping.wait(self._late.poll_seconds)
