"""Keeps a serving copy of an online job current."""

import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from tf_ps.client import maintenance
from tf_ps.client.cluster import Cluster, default_cluster
from tf_ps.config.checks import number
from tf_ps.config.optimizers import SGD
from tf_ps.config.retention import Retention
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.releases.artefact import MANIFEST, Artefact
from tf_ps.releases.donefiles import Donefiles, Entry
from tf_ps.releases.store import Store
from tf_ps.serving import networks_table
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.manifest import Manifest
from tf_ps.table import loading
from tf_ps.table.table import Table, placed_of, settings_of, table_from_settings

logger = logging.getLogger("tf_ps")


class Applied(NamedTuple):
    release: str  # its folder in the output
    rows: int  # that the copy then has
    seconds: float


class Follower:
    """Keeps a serving copy of an online job's tables and networks up to date.

    It applies the job's bases and deltas to tables of the same names. Its position is kept with the
    tables, so a new follower goes on from there. It needs no TensorFlow.

    Args:
        output: The job's output folder or URL.
        cluster: For serving; never the job's own. By default the last connected, or this process.
        side_by_side: Loads a base beside the rows that serve, which takes memory for both.
            Otherwise predictions wait for the load.
        storage_options: Arguments for pyarrow's file system, when a path is an object store's URL.

    Attributes:
        tables: By name, once a release has been applied.

    Examples:
        >>> follower = tf_ps.online.Follower("output")
        >>> while applied := follower.step():
        ...     print(applied.release)
        20240502/base
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        cluster: Cluster | None = None,
        side_by_side: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        self._output, self._side_by_side = Store(output, storage_options), side_by_side
        self._done, self._cluster = Donefiles(self._output), cluster or default_cluster()
        self._networks = networks_table.create(self._cluster)
        self.tables: dict[str, Table] = {}

    def step(self) -> Applied | None:
        """Applies the next release, if any. Those before the newest base are passed over.

        Returns:
            Its folder as `release`, the `rows` that the copy then has, and the `seconds` it took.
            None if there is no new release.

        Raises:
            TableError: The release cannot be read.
        """
        releases = self._done.releases()
        bases = [i for i, entry in enumerate(releases) if entry.kind == "base"]
        chain = releases[bases[-1] :] if bases else []
        place = self._place_in(chain)
        return self._apply(chain[place]) if place < len(chain) else None

    def run(
        self,
        poll_seconds: float = 5.0,
        *,
        stop: threading.Event | None = None,
        on_applied: Callable[[Applied], object] | None = None,
    ) -> None:
        """Follows the job until it is told to stop.

        A release that cannot be read is tried again, while the copy serves the one before. Errors
        that waiting cannot mend are raised.

        Args:
            poll_seconds: The time between two looks for a new release.
            stop: Set it, from another thread, to make this return.
            on_applied: Is called with what `step` returns, after each release.
        """
        pause, stop = number("poll_seconds", poll_seconds, 0), stop or threading.Event()
        last_news = ""
        while not stop.is_set():
            try:
                applied, news = self.step(), ""
                if not self.tables:
                    news = f"{self._output.root} has no base yet."
            except (OSError, _Unreadable) as error:
                applied, news = None, str(error)
            if news and news != last_news:
                logger.warning("%s Trying again.", news)
            last_news = news
            if applied is None:
                stop.wait(pause)
            elif on_applied:
                on_applied(applied)

    def _place_in(self, chain: list[Entry]) -> int:
        """How many of its releases the copy has."""
        version = networks_table.version(self._networks)
        folders = [entry.folder for entry in chain]
        if (folder := version.partition(" ")[0]) not in folders:
            return 0
        release, manifests = self._open(folder)
        has_it = version == _version(folder, release, manifests) and all(
            _has_rows(self._table(name, manifest)) for name, manifest in manifests.items()
        )
        return folders.index(folder) + 1 if has_it else 0

    def _open(self, folder: str) -> tuple[Artefact, dict[str, Manifest]]:
        with _reading():
            release = Artefact(self._output.within(folder))
            return release, {name: release.table_folder(name).manifest() for name in release.tables}

    def _apply(self, entry: Entry) -> Applied:
        start = time.monotonic()
        release, manifests = self._open(entry.folder)
        version = _version(entry.folder, release, manifests)
        tables = {name: self._table(name, manifest) for name, manifest in manifests.items()}
        with _reading():
            files = {name: release.read(name) for name in release.files}
        files[MANIFEST] = json.dumps(release.fields).encode()
        # All is read first, and then shown in a moment: the tables, and last the networks.
        placed = [placed_of(table) for table in (self._networks, *tables.values())]
        with maintenance.locked("apply", *placed), ExitStack() as showing:
            showing.enter_context(networks_table.replacing(self._networks, version, files))
            for name, table in tables.items():
                applied = {info.last_applied for info in placed_of(table).describe()}
                if manifests[name].kind == "delta" and applied == {manifests[name].id}:
                    continue  # by a follower that was killed before the networks
                if manifests[name].kind == "delta" and manifests[name].parent not in applied:
                    self._start_over(name)
                with _reading():
                    folder = release.table_folder(name)
                    showing.enter_context(
                        loading.applying(placed_of(table), folder, self._side_by_side)
                    )
        return Applied(entry.folder, sum(map(len, tables.values())), time.monotonic() - start)

    def _start_over(self, name: str) -> None:
        maintenance.clear(placed_of(self._networks))
        raise _Unreadable(f"Something else changed table '{name}', so it needs the base again.")

    def _table(self, name: str, manifest: Manifest) -> Table:
        settings = serving_settings(manifest.settings)
        if name not in self.tables or settings.schema_difference(settings_of(self.tables[name])):
            try:
                table = table_from_settings(name, settings, self._cluster, read_only=True)
            except ValueError as error:
                raise TableError(f"{error} {_OWN_SERVERS}") from None
            if any(info.step or info.last_export for info in placed_of(table).describe()):
                raise TableError(
                    f"Table '{name}' has been trained on these servers. {_OWN_SERVERS}"
                )
            self.tables[name] = table
        return self.tables[name]


def serving_settings(trained: TableSettings) -> TableSettings:
    """Without an optimiser's state, and without a policy that would drop rows."""
    return replace(
        trained, optimizer=SGD(), wide_optimizer=None, admission=None, retention=Retention()
    )


_OWN_SERVERS = "A follower replaces its tables' rows, so give it other servers than the trainer's."


class _Unreadable(TableError):
    """For now: a store may lag, a base be pruned, or a damaged delta be followed by a new base."""


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except TableError as error:
        raise error if isinstance(error, ServerUnavailableError) else _Unreadable(error) from None


def _has_rows(table: Table) -> bool:
    return all(info.last_applied for info in placed_of(table).describe())


def _version(folder: str, release: Artefact, manifests: dict[str, Manifest]) -> str:
    """Ids come from the day and the pass, so only the content tells two outputs apart."""
    parts = [part.sha256 for manifest in manifests.values() for part in manifest.parts]
    return (
        f"{folder} {hashlib.sha256(json.dumps([release.files, parts]).encode()).hexdigest()[:16]}"
    )
