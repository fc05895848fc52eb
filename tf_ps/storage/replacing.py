"""A single file that takes the place of an earlier one only when it is whole."""

import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tf_ps.storage import files
from tf_ps.storage.filesystem import has_folders, put_in_place, resolve

Path = str | os.PathLike[str]


@contextmanager
def replacing(
    path: Path, options: files.StorageOptions, guard: Callable[[], object] = lambda: None
) -> Iterator[Any]:
    """A binary file to write. A name that ends in .gz, .bz2, .zst or .lz4 compresses it.

    It is a draft on an object store too, where closing a stream after an error would publish it.
    `guard` can raise once the draft is whole, and the earlier file then stays.
    """
    with _draft(path, options) as (filesystem, draft, target):
        with filesystem.open_output_stream(draft) as stream:
            yield stream
        files.sync(filesystem, draft)
        guard()
        put_in_place(filesystem, draft, target)
        files.sync(filesystem, os.path.dirname(target))


def check_writable(path: Path, options: files.StorageOptions) -> None:
    """Raises what `replacing` would, and leaves the file as it is."""
    with _draft(path, options) as (filesystem, draft, _):
        filesystem.open_output_stream(draft).close()
        with suppress(OSError):
            filesystem.delete_file(draft)


def target_of(name: str) -> str | None:
    """The file that a draft of this name was to replace. None if it is no draft's name."""
    return draft[1] if (draft := re.fullmatch(r"\.[0-9a-f]{8}-(.+)", name)) else None


@contextmanager
def _draft(path: Path, options: files.StorageOptions) -> Iterator[tuple[Any, str, str]]:
    filesystem, target = resolve(path, options)
    is_local = filesystem.type_name == "local"
    if is_local and os.path.exists(target) and not os.path.isfile(target):
        raise OSError(f"Cannot write {os.fspath(path)}: it is a folder, a pipe or a device.")
    target = os.path.realpath(target) if is_local else target
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{secrets.token_hex(4)}-{name}")
    try:
        if is_local:
            os.makedirs(folder, exist_ok=True)
        elif has_folders(filesystem):
            filesystem.create_dir(folder)
        try:
            yield filesystem, draft, target
        except BaseException:
            with suppress(OSError):
                filesystem.delete_file(draft)
            raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and is_local else error
        raise OSError(f"Cannot write {os.fspath(path)}: {reason}") from None
