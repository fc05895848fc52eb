"""A checkpoint, a base or a delta of a whole job: its tables, its networks and their manifest.

docs/online.md has the format.
"""

import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_ps.errors import TableError
from tf_ps.online.donefiles import Entry
from tf_ps.online.store import Store
from tf_ps.storage.folder import Folder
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


class Draft:
    """Takes the place of whatever an attempt that was never recorded has left."""

    def __init__(self, output: Store, entry: Entry, tables: Sequence[str]) -> None:
        self._output, self._entry = output, entry
        self._tables = {name: f"{number:03d}" for number, name in enumerate(tables)}
        self._files: dict[str, str] = {}
        output.delete(entry.folder)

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
        text, path = store.read(MANIFEST), store.path(MANIFEST)
        if not text:
            raise TableError(
                f"{self.path} is not a checkpoint, base or delta of an online job, or was deleted: "
                f"it has no {MANIFEST}."
            )
        try:
            self.fields = fields = json.loads(text)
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
