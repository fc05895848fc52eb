"""A table's rows as one blob that another library's file can hold.

The blob is a zip: of a checkpoint's folder, or of one file, `reference.json`, that names a
checkpoint.
"""

import hashlib
import io
import json
import logging
import os
import re
import shutil
import tempfile
import time
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from tf_ps.client.connection import new_id
from tf_ps.errors import TableError
from tf_ps.storage import files
from tf_ps.storage.folder import Folder
from tf_ps.storage.json_text import parse_json
from tf_ps.table.table import Table

logger = logging.getLogger("tf_ps")

_REFERENCE = "reference.json"
_NAME = re.compile(r"\w[\w.-]*-[0-9a-f]{16}/[0-9a-f]{12}/\d{20}")
_own_directory: ContextVar[str | None] = ContextVar("snapshots", default=None)


@contextmanager
def found_in(directory: str) -> Iterator[None]:
    """Looks there first. A copied file still names the checkpoints of its original."""
    token = _own_directory.set(directory)
    try:
        yield
    finally:
        _own_directory.reset(token)


def _is_small(table: Table) -> bool:
    return sum(info.row_bytes for info in table._placed.describe()) <= table.snapshots.inline_bytes


def pack(table: Table, destination: str) -> bytes:
    if not _is_small(table):
        return pack_reference(*_save_beside(table, destination))
    with tempfile.TemporaryDirectory(prefix="tf_ps-") as scratch:
        with files.scratch(scratch):
            table.save(scratch)
        return pack_folder(scratch)


def pack_folder(checkpoint: str) -> bytes:
    blob = io.BytesIO()
    with zipfile.ZipFile(blob, "w") as archive:
        for file in sorted(Path(checkpoint).iterdir()):
            archive.write(file, file.name)
    return blob.getvalue()


def pack_reference(path: str, name: str) -> bytes:
    blob = io.BytesIO()
    with zipfile.ZipFile(blob, "w") as archive:
        archive.writestr(_REFERENCE, json.dumps({"path": path, "name": name}))
    return blob.getvalue()


def unpack(table: Table, blob: bytes) -> None:
    with checkpoint_in(table, blob) as path:
        restore(table, path)


@contextmanager
def checkpoint_in(table: Table, blob: bytes) -> Iterator[str]:
    """The path of the one that the blob refers to, or of a copy of the one that it holds."""
    with ExitStack() as stack:
        try:
            with zipfile.ZipFile(io.BytesIO(blob)) as archive:
                if _REFERENCE in archive.namelist():
                    path = _find(table, parse_json(archive.read(_REFERENCE)))
                else:
                    path = stack.enter_context(tempfile.TemporaryDirectory(prefix="tf_ps-"))
                    archive.extractall(path)
        except zipfile.BadZipFile as error:
            message = f"The saved rows of table '{table.name}' are damaged: {error}"
            raise TableError(message) from None
        del archive, blob  # the caller may keep the checkpoint for long
        yield path


def restore(table: Table, path: str) -> None:
    """As Keras does, loads the weights alone if the optimiser is another."""
    saved, own = table._folder(path).manifest().settings, table._placed.settings
    if difference := saved.schema_difference(own, ("dim", "wide")):
        raise ValueError(
            f"The saved table does not fit '{table.name}': its {difference}. Make the table as it "
            "was saved, or leave it out with load_weights(..., skip_mismatch=True)."
        )
    if difference := saved.schema_difference(own):
        warnings.warn(
            f"Table '{table.name}' takes the saved weights, but its optimiser starts afresh, "
            f"because the saved {difference}.",
            stacklevel=2,
        )
    table.load(path, weights_only=bool(difference))


def checkpoint_named_in(blob: bytes) -> str | None:
    """Where the rows are within the snapshots' directory, unless the blob holds them itself."""
    return reference["name"] if (reference := reference_in(blob)) else None


def reference_in(blob: bytes) -> dict[str, str] | None:
    """The arguments of `pack_reference`, if that made the blob."""
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(io.BytesIO(blob)) as archive:
        reference = parse_json(archive.read(_REFERENCE))
        return reference if _NAME.fullmatch(reference["name"]) else None
    return None


def _save_beside(table: Table, destination: str) -> tuple[str, str]:
    """Returns the checkpoint's path, and its name within the snapshots' directory."""
    # By the table's id and the file, so that neither another run nor a backup retires a best model.
    file = hashlib.sha256(os.fsencode(destination)).hexdigest()[:12]
    series = f"{table.name}-{table._placed.id:016x}/{file}"
    parent = table._folder(f"{table.snapshots.directory}/{series}")
    name = f"{time.time_ns():020d}"
    table.save(parent.file(name))
    logger.warning(
        "Table '%s' is too large to go inside the saved file, which refers to %s instead.",
        table.name,
        parent.file(name),
    )
    # Without a destination, as for a pickle, nothing shows that this save replaces another.
    if table.snapshots.keep is not None and destination:
        older = [other for other in parent.names() if other != name and other.isdigit()]
        for old in older[: max(0, len(older) + 1 - table.snapshots.keep)]:
            table._folder(parent.file(old)).delete()
    return parent.file(name), f"{series}/{name}"


def _find(table: Table, reference: dict[str, str]) -> str:
    def within(*tops: str | None) -> list[str]:
        return [f"{top}/{reference['name']}" for top in tops if top]

    moved = within(os.environ.get("TF_PS_SNAPSHOTS"), table.snapshots.directory)
    for path in (*within(_own_directory.get()), reference["path"], *moved):
        if table._folder(path).has_manifest():
            return path
    raise TableError(
        f"The rows of table '{table.name}' were too large for this file, and the checkpoint that "
        f"it refers to, {reference['path']}, is gone. Only the newest Snapshots(keep=...) are "
        f"kept. If it was moved, set TF_PS_SNAPSHOTS to the folder that now holds "
        f"{reference['name']}."
    )


class Temporary:
    """A checkpoint that lasts as long as this object does."""

    def __init__(self, table: Table) -> None:
        if _is_small(table):
            self.path = tempfile.mkdtemp(prefix="tf_ps-")
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
            with files.scratch(self.path):
                table.save(self.path)
        else:
            folder = table._folder(f"{table.snapshots.directory}/weights-{new_id():016x}")
            self.path = folder.path
            weakref.finalize(self, _delete, folder)
            table.save(self.path)

    def __deepcopy__(self, memo: object) -> "Temporary":
        return self


def _delete(folder: Folder) -> None:
    with suppress(OSError):
        folder.delete()
