"""Where releases come from: an online job's output, or a saved Keras model."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import keras
import tensorflow as tf

from tf_ps.client.cluster import embedded
from tf_ps.data.layout import Layout, listing
from tf_ps.errors import TableError
from tf_ps.layers.table_state import loading_rows_with
from tf_ps.releases.artefact import MANIFEST, Artefact, unpack
from tf_ps.releases.donefiles import Donefiles, Entry
from tf_ps.releases.store import Store
from tf_ps.serving.follower import serving_settings
from tf_ps.serving.network import published_phase, revive
from tf_ps.serving.server.release import ServedNetwork
from tf_ps.storage.folder import Folder
from tf_ps.table import snapshots
from tf_ps.table.serving_rows import SavedTable
from tf_ps.table.table import Table, table_from_settings


class SavedRelease(NamedTuple):
    """A release, but for its rows: each table has a chain of a whole table and its deltas."""

    published: float
    network: ServedNetwork
    weights: list[tf.Tensor]
    chains: Mapping[Table, Sequence[SavedTable]]


class Source(Protocol):
    path: str

    def names(self) -> list[str]:
        """Of the releases that may serve, oldest first."""

    def open(self, name: str) -> SavedRelease: ...


class KerasFile:
    """One release, which is named by the file's content.

    Args:
        layout: Of the click logs that the model reads, if it does.
        tables: Where to look first for rows that the file only refers to.
        scratch: Keeps the rows that the file holds, for a server that loses them.
    """

    def __init__(
        self, file: Path, layout: Layout | None, tables: Path | None, scratch: ExitStack
    ) -> None:
        self.path, self._file, self._layout = str(file), file, layout
        self._tables, self._scratch = tables, scratch

    def names(self) -> list[str]:
        return [self._name]

    def open(self, name: str) -> SavedRelease:
        return self._release

    @cached_property
    def _name(self) -> str:
        digest = hashlib.sha256()
        with self._file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()[:12]

    @cached_property
    def _release(self) -> SavedRelease:
        chains = {}

        def load(table: Table, blob: bytes) -> None:
            path = self._scratch.enter_context(snapshots.checkpoint_in(table, blob))
            folder = Folder(path, table.storage_options)
            chains[table] = [SavedTable(folder, folder.manifest())]

        if self._file.suffix != ".keras":
            raise ValueError(f"{self._file} is not a .keras file. Write one with `model.save`.")
        nearby = snapshots.found_in(str(self._tables)) if self._tables else nullcontext()
        with nearby, loading_rows_with(load):
            model = keras.models.load_model(self._file, compile=False)
        network = ServedNetwork(model, self._layout)
        weights = [tf.convert_to_tensor(variable) for variable in network.variables]
        return SavedRelease(self._file.stat().st_mtime, network, weights, chains)


class _Link(NamedTuple):
    artefact: Artefact
    tables: dict[str, SavedTable]


class OnlineOutput:
    """The bases and deltas that an online job publishes.

    Args:
        pinned: The only release that may serve.
    """

    def __init__(self, output: Store, phase: str | None, pinned: str | None) -> None:
        self.path, self._output, self._done = output.root, output, Donefiles(output)
        self._phase, self._pinned = phase, pinned and pinned.strip("/")
        self._entries: list[Entry] = []
        self._links: dict[str, _Link] = {}  # a day has up to 1,440, and each is read once
        self._network: tuple[object, ServedNetwork] | None = None

    def names(self) -> list[str]:
        self._entries = self._done.releases()
        names = [entry.folder for entry in self._entries]
        if self._pinned and self._pinned not in names:
            raise TableError(
                f"{self.path} has no release {self._pinned}. It has {listing(names, 8) or 'none'}."
            )
        bases = [i for i, entry in enumerate(self._entries) if entry.kind == "base"]
        # The base before the last is there to fall back on.
        return [self._pinned] if self._pinned else names[min(bases[-2:], default=len(names)) :]

    def open(self, name: str) -> SavedRelease:
        links = self._chain_to(name)
        artefact, tables = links[-1]
        phase = published_phase(artefact.fields, self._phase)
        network = self._network_of(artefact.read(f"{phase}.json"), tables)
        weights = network.weights_from(unpack(artefact.read(f"{phase}.npz")), phase)
        chains = {}
        for table in network.tables:
            saved = [link.tables[table.name] for link in links if table.name in link.tables]
            wholes = [i for i, each in enumerate(saved) if each.manifest.kind != "delta"]
            chains[table] = saved[max(wholes, default=0) :]
        return SavedRelease(self._output.modified(f"{name}/{MANIFEST}"), network, weights, chains)

    def _chain_to(self, name: str) -> list[_Link]:
        """From its base on."""
        before = list(itertools.takewhile(lambda entry: entry.folder != name, self._entries))
        bases = [i for i, e in enumerate(self._entries[: len(before) + 1]) if e.kind == "base"]
        if not bases:
            raise TableError(f"No base comes before {name}.")
        names = [*(entry.folder for entry in before[bases[-1] :]), name]
        known = {each: self._links[each] for each in names[:-1] if each in self._links}
        # Names come from the day and the pass, so an output that is written anew has the same.
        if known and _manifests(self._read(last := [*known][-1])) != _manifests(known[last]):
            known.clear()
        self._links = known
        for each in names:
            known[each] = known.get(each) or self._read(each)
        return [known[each] for each in names]

    def _read(self, name: str) -> _Link:
        artefact = Artefact(self._output.within(name))
        folders = {table: artefact.table_folder(table) for table in artefact.tables}
        return _Link(artefact, {n: SavedTable(f, f.manifest()) for n, f in folders.items()})

    def _network_of(self, description: bytes, saved: Mapping[str, SavedTable]) -> ServedNetwork:
        settings = {name: serving_settings(each.manifest.settings) for name, each in saved.items()}
        if not self._network or self._network[0] != (description, settings):
            tables = {
                name: table_from_settings(name, each, embedded(), read_only=True)
                for name, each in settings.items()
            }
            layout, model = revive(description, tables)
            self._network = (description, settings), ServedNetwork(model, layout)
        return self._network[1]


def _manifests(link: _Link) -> list[object]:
    return [each.manifest for each in link.tables.values()]
