"""The tables within a .keras file, read and rewritten without Keras."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tf_ps.errors import TableError
from tf_ps.storage.folder import Folder
from tf_ps.storage.replacing import replacing
from tf_ps.table import snapshots

_WEIGHTS = "model.weights.h5"
_ROWS = "/vars/rows"  # how the name of a TableState's entry ends
_REFERENCE_BYTES = 1 << 16  # more than a path takes


@dataclass(frozen=True)
class _Entry:
    """A table's rows: a scratch copy of the file's own, or the checkpoint that it refers to."""

    folder: Folder
    reference: Mapping[str, str] | None = None


@contextmanager
def reading(model: Path, directory: Path) -> Iterator[list[Folder]]:
    """A checkpoint of each table. `directory` has those that are too large for the file."""
    with tempfile.TemporaryDirectory(prefix="tf_ps-") as scratch:
        yield [entry.folder for entry in _unpack(model, directory, Path(scratch)).values()]


@contextmanager
def editing(model: Path, directory: Path) -> Iterator[list[Folder]]:
    """As `reading`. What the block saves to them goes into the file, which is replaced whole."""
    stamp = _stamp(model)

    def check_unchanged() -> None:
        if _stamp(model) != stamp:
            raise TableError(f"{model} was saved again meanwhile. Run the command again.")

    with tempfile.TemporaryDirectory(prefix="tf_ps-") as scratch:
        entries = _unpack(model, directory, Path(scratch))
        for entry in entries.values():
            if entry.reference and not Path(entry.folder.path).is_relative_to(directory):
                raise TableError(
                    f"The rows of {model} are outside its folder, in {entry.folder.path}, where "
                    "another model may use them. Name that folder instead."
                )
        before = {name: entry.folder.manifest() for name, entry in entries.items()}
        yield [entry.folder for entry in entries.values()]
        blobs = {}
        for name, entry in entries.items():
            if entry.reference is None:
                if entry.folder.manifest() != before[name]:
                    blobs[name] = snapshots.pack_folder(entry.folder.path)
            # A copied model still names the original's checkpoint, and would load that.
            elif entry.reference["path"] != entry.folder.path:
                blobs[name] = snapshots.pack_reference(entry.folder.path, entry.reference["name"])
        check_unchanged()
        if blobs:
            packed = _repack(model, Path(scratch), blobs)
            with replacing(model, None, check_unchanged) as stream, packed.open("rb") as source:
                shutil.copyfileobj(source, stream)


def checkpoints_of(model: Path) -> list[str]:
    """Those that the file refers to. One that cannot be read shows none to be its own."""
    names: list[str | None] = []

    def visit(name: str, item: Any) -> None:
        if name.endswith(_ROWS) and item.size <= _REFERENCE_BYTES:
            names.append(snapshots.checkpoint_named_in(item[()].tobytes()))

    with (
        suppress(OSError, KeyError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(model) as archive,
        h5py.File(archive.open(_WEIGHTS)) as weights,
    ):
        weights.visititems(visit)
    return [name for name in names if name]


def _stamp(file: Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_mtime_ns


def _unpack(model: Path, directory: Path, scratch: Path) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}

    def visit(name: str, item: Any) -> None:
        if not (name.endswith(_ROWS) and item.dtype == np.uint8):
            return
        blob = item[()].tobytes()
        if reference := snapshots.reference_in(blob):
            entries[name] = _Entry(_find(model, directory, reference), reference)
            return
        copy = scratch / f"table-{len(entries)}"
        with zipfile.ZipFile(BytesIO(blob)) as archive:
            archive.extractall(copy)
        entries[name] = _Entry(Folder(copy))

    try:
        with zipfile.ZipFile(model) as archive, h5py.File(archive.extract(_WEIGHTS, scratch)) as h5:
            h5.visititems(visit)
    except (KeyError, zipfile.BadZipFile) as error:
        raise TableError(f"{model} is damaged, or no Keras model: {error}") from None
    return entries


def _find(model: Path, directory: Path, reference: Mapping[str, str]) -> Folder:
    for folder in (Folder(directory / reference["name"]), Folder(reference["path"])):
        if folder.has_manifest():
            return folder
    raise TableError(
        f"{model} keeps the rows of a table in {directory / reference['name']}, which is gone."
    )


def _repack(model: Path, scratch: Path, blobs: Mapping[str, bytes]) -> Path:
    """Into a new HDF5 file, since the old one would keep the bytes of what is replaced."""
    weights, packed = scratch / "new.h5", scratch / "new.keras"
    with h5py.File(scratch / _WEIGHTS) as old, h5py.File(weights, "w") as new:

        def copy(name: str, item: Any) -> None:
            if name in blobs:
                new[name] = np.frombuffer(blobs[name], np.uint8)
            elif isinstance(item, h5py.Group):
                new.require_group(name).attrs.update(item.attrs)
            else:
                old.copy(item, new, name)

        new.attrs.update(old.attrs)
        old.visititems(copy)
    with zipfile.ZipFile(model) as source, zipfile.ZipFile(packed, "w") as archive:
        for member in source.infolist():
            if member.filename == _WEIGHTS:
                archive.write(weights, _WEIGHTS)
            else:
                archive.writestr(member, source.read(member))
    return packed
