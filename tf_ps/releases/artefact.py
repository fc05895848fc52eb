"""A checkpoint, a base or a delta of a whole job: its tables, its networks and their manifest.

docs/online.md has the format.
"""

import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_ps.errors import TableError
from tf_ps.releases.donefiles import Entry
from tf_ps.releases.store import Store
from tf_ps.storage.folder import Folder
from tf_ps.storage.json_text import MAX_BYTES, parse_json
from tf_ps.storage.manifest import check_format

FORMAT, VERSION = "tf_ps.online", 1
MANIFEST, DENSE = "_online.json", "dnn_plugin"


def save_id(entry: Entry, table: str) -> str:
    """The same whenever the job comes to this point."""
    text = f"{entry.kind}/{entry.at.day_name}/{entry.at.number}/{table}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def pack(arrays: Iterable[Any]) -> bytes:
    packed = io.BytesIO()
    np.savez(packed, *arrays)
    return packed.getvalue()


def unpack(data: bytes) -> list[NDArray[Any]]:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return [arrays[f"arr_{i}"] for i in range(len(arrays))]


def clear(output: Store, entry: Entry) -> list[str]:
    """Deletes the files that a job wrote for `entry`. Gives the saved tables that it did not."""
    store, others = output.within(entry.folder), list[str]()
    if not (names := store.names()):
        return others
    for name in filter(str.isdecimal, names):
        if _is_another_save(folder := store.table_folder(name), entry):
            others.append(name)
        else:
            folder.delete()
    listed: Iterable[str] = ()
    with suppress(TableError):  # an attempt that ended before its manifest
        listed = Artefact(store).files
    if DENSE in names:
        store.delete_drafts(DENSE, lambda name: name.endswith((".json", ".npz")))
        for name in sorted(set(listed) & set(store.names(DENSE))):
            store.delete(f"{DENSE}/{name}")
        store.delete_if_empty(DENSE)
    store.delete_drafts("", lambda name: name == MANIFEST)
    if MANIFEST in names:  # last, so that a deletion that is cut short can be taken up again
        store.delete(MANIFEST)
    store.delete_if_empty()
    return others


def _is_another_save(folder: Folder, entry: Entry) -> bool:
    try:
        manifest = folder.manifest()
    except TableError:
        return False
    return manifest.id != save_id(entry, manifest.table)


class Draft:
    """Takes the place of whatever an attempt that was never recorded has left."""

    def __init__(self, output: Store, entry: Entry, tables: Sequence[str]) -> None:
        self._output, self._entry = output, entry
        self._tables = {name: f"{number:03d}" for number, name in enumerate(tables)}
        self._files: dict[str, str] = {}
        if taken := set(clear(output, entry)) & set(self._tables.values()):
            raise TableError(
                f"{output.path(entry.folder)}/{min(taken)} holds a saved table that this job did "
                "not write. Move it away, or choose another output."
            )

    def table_folder(self, name: str) -> Folder:
        return self._output.table_folder(f"{self._entry.folder}/{self._tables[name]}")

    def add(self, name: str, data: bytes) -> None:
        self._output.write(f"{self._entry.folder}/{DENSE}/{name}", data)
        self._files[name] = hashlib.sha256(data).hexdigest()

    def finish(self, **more: Any) -> None:
        entry = self._entry
        fields = {
            "format": FORMAT,
            "version": VERSION,
            "kind": entry.kind,
            "day": entry.at.day_name,
            "pass": entry.at.number,
            "tables": self._tables,
            "files": self._files,
            **more,
        }
        self._output.write(f"{entry.folder}/{MANIFEST}", json.dumps(fields, indent=1).encode())


class Artefact:
    def __init__(self, store: Store) -> None:
        self._store, self.path = store, store.root
        text, path = store.read(MANIFEST, MAX_BYTES + 1), store.path(MANIFEST)
        if not text:
            raise TableError(
                f"{self.path} is not a checkpoint, base or delta of an online job, or was deleted: "
                f"it has no {MANIFEST}."
            )
        try:
            self.fields = fields = parse_json(text)
            check_format(fields, FORMAT, VERSION, path)
            self.kind: str = fields["kind"]
            self.tables: dict[str, str] = dict(fields["tables"])
            self.files: dict[str, str] = dict(fields["files"])
            self.phases: list[str] = list(fields["phases"])
            if not all(number.isdecimal() for number in self.tables.values()):
                raise ValueError("a table's folder is not a number")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise TableError(f"{path} is damaged: {error!r}.") from None

    def table_folder(self, name: str) -> Folder:
        return self._store.table_folder(self.tables[name])

    def read(self, name: str) -> bytes:
        data = self._store.read(f"{DENSE}/{name}")
        if hashlib.sha256(data).hexdigest() != self.files.get(name):
            problem = (
                "damaged or altered: its checksum is not the manifest's" if data else "missing"
            )
            raise TableError(f"{self._store.path(f'{DENSE}/{name}')} is {problem}.")
        return data
