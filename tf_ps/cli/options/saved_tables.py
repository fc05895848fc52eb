"""The folders that hold tables: one saved table, a model, or what an online job has written."""

import fcntl
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from tf_ps.errors import TableError
from tf_ps.online.output.lock import locked
from tf_ps.releases.artefact import MANIFEST, Artefact
from tf_ps.releases.donefiles import FILES, Donefiles
from tf_ps.releases.store import Store
from tf_ps.storage import locks
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.folder import Folder
from tf_ps.storage.manifest import FILE_NAME
from tf_ps.storage.saved_rows import SavedRows
from tf_ps.table.dense import is_dense

_MODEL, _LAYOUT, _TABLES = "model.keras", "layout.json", "tables"


class SavedTables(ABC):
    def __init__(self, store: Store) -> None:
        self.store = store

    @abstractmethod
    def reading(self) -> AbstractContextManager[list[Folder]]:
        """A folder for each table."""

    @abstractmethod
    def editing(self) -> AbstractContextManager[list[Folder]]:
        """As `reading`, with other writers kept out. The block may save to the folders."""

    def earlier_saves(self) -> list[Folder]:
        """Of the same tables. Call it while `editing`."""
        return []

    def layouts(self) -> list[str]:
        """With which the tables' logs were read, as JSON."""
        return []

    def what_remains(self) -> str:
        """For the user, the other files here that may hold the tables' rows."""
        return ""


def saved_tables(path: str, options: StorageOptions) -> SavedTables:
    store = Store(path, options)
    if store.exists(FILE_NAME):
        return _OneTable(store)
    if store.is_local and store.exists(_MODEL):
        return _ModelFolder(store)
    if store.exists(FILES["checkpoint"]):
        return _JobOutput(store)
    if store.exists(MANIFEST):
        return _JobSave(store)
    raise TableError(
        f"{store.root} is not a saved table, a model folder or an online job's output, or its save "
        f"did not finish: it has no {FILE_NAME}, {_MODEL} or {FILES['checkpoint']}."
    )


class _OneTable(SavedTables):
    def reading(self) -> AbstractContextManager[list[Folder]]:
        return nullcontext([Folder(self.store.root, self.store.options)])

    @contextmanager
    def editing(self) -> Iterator[list[Folder]]:
        with _without_trainer(self.store, _output_around(_parent(self.store))) as store:
            yield [store.table_folder("")]


class _ModelFolder(SavedTables):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._path = Path(store.root).resolve()

    def reading(self) -> AbstractContextManager[list[Folder]]:
        from tf_ps.table import keras_file  # other folders need no h5py

        return keras_file.reading(self._path / _MODEL, self._path / _TABLES)

    @contextmanager
    def editing(self) -> Iterator[list[Folder]]:
        from tf_ps.table import keras_file

        model = self._path / _MODEL
        # Whoever waits for this lock while the file is replaced goes on to lock the new one.
        with locks.holding(str(model), fcntl.LOCK_EX):
            self.store.delete_drafts("", _MODEL.__eq__)
            with keras_file.editing(model, self._path / _TABLES) as folders:
                yield folders

    def earlier_saves(self) -> list[Folder]:
        return [Folder(file.parent) for file in (self._path / _TABLES).glob(f"*/*/*/{FILE_NAME}")]

    def layouts(self) -> list[str]:
        if not self.store.exists(_LAYOUT):
            return []
        return [self.store.read(_LAYOUT).decode()]

    def what_remains(self) -> str:
        others = sorted(map(str, set(self._path.rglob("*.keras")) - {self._path / _MODEL}))
        return f"Other models there keep the rows within them: {', '.join(others)}." * bool(others)


class _JobSave(SavedTables):
    """One checkpoint, base or delta."""

    def reading(self) -> AbstractContextManager[list[Folder]]:
        return nullcontext(_sparse_tables(self.store))

    @contextmanager
    def editing(self) -> Iterator[list[Folder]]:
        with _without_trainer(self.store, _output_around(self.store)) as store:
            yield _sparse_tables(store)

    def layouts(self) -> list[str]:
        if sources := Artefact(self.store).fields.get("sources"):
            return [json.dumps(source["layout"]) for source in sources.values()]
        output = _output_around(self.store)
        return _JobOutput(output).layouts() if output else []


class _JobOutput(SavedTables):
    """Its tables are those of its last checkpoint, from which the job goes on."""

    def reading(self) -> AbstractContextManager[list[Folder]]:
        return nullcontext(_sparse_tables(self._checkpoints()[-1]))

    @contextmanager
    def editing(self) -> Iterator[list[Folder]]:
        with _without_trainer(self.store, self.store) as self.store:
            yield _sparse_tables(self._checkpoints()[-1])

    def earlier_saves(self) -> list[Folder]:
        kept = [store for store in self._checkpoints()[:-1] if store.exists(MANIFEST)]
        return [folder for store in kept for folder in _sparse_tables(store)]

    def layouts(self) -> list[str]:
        return _JobSave(self._checkpoints()[-1]).layouts()

    def what_remains(self) -> str:
        return (
            "Serving loses the rows with the job's next delta or base. The published ones keep "
            "them until they are deleted, or named in this command."
        )

    def _checkpoints(self) -> list[Store]:
        if not (entries := Donefiles(self.store).entries("checkpoint")):
            raise TableError(f"The online job has no checkpoint in {self.store.root} yet.")
        return [self.store.within(entry.folder) for entry in entries]


def _sparse_tables(store: Store) -> list[Folder]:
    """A checkpoint also has the towers that asynchronous workers share."""
    save = Artefact(store)
    return [each for each in map(save.table_folder, save.tables) if not is_dense(SavedRows(each))]


def _parent(store: Store) -> Store:
    root = os.path.realpath(store.root) if store.is_local else store.root
    parent = os.path.dirname(root)
    return store if parent.endswith(":") else Store(parent, store.options)  # at a URL's scheme


def _output_around(save: Store) -> Store | None:
    with suppress(OSError):  # a user may have no rights above a table's own folder
        if save.exists(MANIFEST):
            output = _parent(_parent(save))
            return output if any(map(output.exists, FILES.values())) else None
    return None


@contextmanager
def _without_trainer(store: Store, output: Store | None) -> Iterator[Store]:
    """Holds the lock of the online job that writes to `output`, and guards `store` with it."""
    with ExitStack() as stack:
        if output is not None:
            try:
                store = store.guarded(stack.enter_context(locked(output)))
            except TableError:
                raise TableError(
                    f"An online job or another command is writing to {output.root}, so nothing was "
                    "changed. Stop the job with SIGTERM, at which it checkpoints, run this command "
                    "again, and then start the job again."
                ) from None
        yield store
