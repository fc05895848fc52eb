"""Keeps the newest good release of a source loaded and warm."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tf_ps.client.cluster import Cluster
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.serving.server.inputs.keras_inputs import KerasInputs
from tf_ps.serving.server.query import Refusal
from tf_ps.serving.server.release import Release, Rows
from tf_ps.serving.server.sources import Source
from tf_ps.table.serving_rows import DamagedTableError, RowOptions, ServingRowStore

logger = logging.getLogger("tf_ps")

_RENEW_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0  # before a release that failed is tried again


class _Failure(NamedTuple):
    message: str
    pause: float
    until: float


class Loader:
    """Loads a source's releases, and keeps the newest good one.

    Attributes:
        current: Replaced whole, so whoever reads it once has one release.
        skipped: How many releases could not be loaded.
    """

    def __init__(self, source: Source, cluster: Cluster, int8: bool, poll_seconds: float) -> None:
        self._source, self._store = source, ServingRowStore(cluster)
        self._int8, self._poll_seconds = int8, poll_seconds
        self._stop = threading.Event()
        self._failures: dict[str, _Failure] = {}  # by release
        self._damaged: dict[str, _Failure] = {}  # by a table's folder, which later deltas need too
        self._last_news: dict[str, str] = {}
        self.current: Release | None = None
        self.skipped = 0

    def run(self, on_ready: Callable[[], object]) -> None:
        """Until `stop`. It raises only if the source has releases and none of them loads."""
        renewing = threading.Thread(target=self._renew, name="tf_ps renew")
        renewing.start()
        try:
            while not self.refresh() and not self._stop.is_set():
                if self._failures:
                    raise TableError(next(iter(self._failures.values())).message)
                self._say("loading", f"{self._source.path} has no base yet. Waiting for one.")
                self._stop.wait(self._poll_seconds)
            if self.current:
                on_ready()
            self._repeat("Cannot look for a release", self._poll_seconds, self.refresh)
        finally:
            self.stop()
            renewing.join()

    def stop(self) -> None:
        self._stop.set()
        self._store.interrupt()

    def refresh(self) -> bool:
        """Takes up the newest release that loads, if it is newer. Returns whether one serves."""
        names = self._source.names()
        self._failures = {name: each for name, each in self._failures.items() if name in names}
        for name in reversed(names):
            if self.current and name == self.current.name and self.current.is_whole:
                break
            if name in self._failures and time.monotonic() < self._failures[name].until:
                continue
            if self._stop.is_set() or self._try(name):
                break
        return self.current is not None

    def _try(self, name: str) -> bool:
        began = time.monotonic()
        try:
            self.current = self._load(name)
        except ServerUnavailableError:
            raise
        except Exception as error:  # a user's layers may raise anything
            if not self._stop.is_set():
                self._skip(name, error)
            return False
        self._failures.pop(name, None)
        logger.info("Serving %s, which took %.2f s to load.", name, time.monotonic() - began)
        return True

    def _skip(self, name: str, error: Exception) -> None:
        earlier = self._failures.get(name)
        message = str(error) if isinstance(error, TableError | ValueError) else repr(error)
        self._failures[name] = _after(earlier, message)
        self.skipped += earlier is None
        if isinstance(error, DamagedTableError):
            path = error.saved.folder.path
            self._damaged[path] = _after(self._damaged.get(path), message)
        is_only_one = not self.current and self._source.names() == [name]  # then `run` raises it
        if not is_only_one and (earlier is None or earlier.message != message):
            logger.warning("Skipping the release %s: %s", name, message)

    def _load(self, name: str) -> Release:
        published, network, weights, chains = self._source.open(name)
        if not all(np.isfinite(each).all() for each in weights if each.dtype.is_floating):
            raise ValueError("Its dense weights are not finite.")
        for folder, _ in (saved for chain in chains.values() for saved in chain):
            if (damage := self._damaged.get(folder.path)) and time.monotonic() < damage.until:
                raise TableError(damage.message)
        rows = {}
        for table, counts in network.tables.items():
            if table not in chains:
                raise TableError(f"{self._source.path} has no rows for table '{table.name}'.")
            held = self._store.load(chains[table], RowOptions(counts, self._int8))
            rows[table] = Rows(held, self._store.client(held, chains[table][-1].manifest))
        release = Release(name, published, network, weights, rows)
        # A Keras model may well refuse zeros. A model of click logs takes missing values.
        with suppress(*[Refusal] if isinstance(network.inputs, KerasInputs) else []):
            release.predict([network.inputs.example()])
        return release

    def _renew(self) -> None:
        self._repeat("Cannot reach the rows", _RENEW_SECONDS, self._store.renew)

    def _repeat(self, trouble: str, seconds: float, work: Callable[[], object]) -> None:
        while not self._stop.wait(seconds):
            try:
                work()
                self._last_news.pop(trouble, None)
            except (OSError, TableError) as error:
                self._say(trouble, f"{trouble}: {error} Trying again.")

    def _say(self, topic: str, news: str) -> None:
        if self._last_news.get(topic) != news:
            logger.warning("%s", news)
        self._last_news[topic] = news


def _after(earlier: _Failure | None, message: str) -> _Failure:
    pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _FIRST_PAUSE
    return _Failure(message, pause, time.monotonic() + pause)
