"""Turns paths, folders, globs and URLs into a stable list of files, and shares it out."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa
from pyarrow import fs

from tf_ps.storage.filesystem import resolve

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

# Markers, checksums, slot lists and unfinished uploads lie beside the data.
_NOT_DATA = ("_*", ".*", "~$*", "*.done", "done", "*.crc", "*.pbtxt", "*._COPYING_", "*_$folder$")


@dataclass(frozen=True)
class Source:
    """A file, of which this worker takes every `sharers`-th example, from number `share` on."""

    name: str
    filesystem: fs.FileSystem
    path: str
    size: int
    share: int = 0
    sharers: int = 1
    table: pa.Table | None = None  # in memory, in place of the file


def list_files(paths: Paths, options: Mapping[str, Any] | None = None) -> list[Source]:
    """The files in the order given, those of a folder or glob sorted, and each only once."""
    found: dict[tuple[str, str], Source] = {}
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        for source in _expand(os.fspath(path), options):
            found.setdefault((source.filesystem.type_name, source.path), source)
    if not found:
        raise ValueError("No files were given.")
    return list(found.values())


def share_files(sources: Sequence[Source], worker: int, workers: int) -> list[Source]:
    """Whole files while they go round; the rest are read by all workers, and split by example."""
    if not 0 <= worker < workers:
        raise ValueError(
            f"`worker` must be from 0 to {workers - 1} (workers - 1), but is {worker}."
        )
    if workers == 1:
        return list(sources)
    # Sorted, since workers may have been given the same files in different orders.
    ordered = sorted(sources, key=lambda source: source.path)
    whole = len(ordered) - len(ordered) % workers
    shared = [replace(source, share=worker, sharers=workers) for source in ordered[whole:]]
    return ordered[worker:whole:workers] + shared


def _expand(text: str, options: Mapping[str, Any] | None) -> list[Source]:
    if not text:
        raise ValueError("A file's name is empty.")
    filesystem, path = resolve(text, options)
    prefix = "" if filesystem.type_name == "local" else _url_prefix(text, path)
    is_glob = _is_glob(path)
    info = filesystem.get_file_info(path) if not (is_glob and prefix) else None
    if text == "-" or (info and info.type == fs.FileType.Unknown):
        raise ValueError(
            f"{text} is a pipe or a device, but the data is read more than once. Save it to a "
            "file, or convert files on the way with --pipe-command."
        )
    if info and info.is_file:
        return [Source(text, filesystem, path, info.size)]
    if info and info.type == fs.FileType.Directory:
        files = list(_files_below(filesystem, path))
        if not files:
            raise FileNotFoundError(f"The folder {text} holds no data files.")
    else:
        files = list(_glob(filesystem, path)) if is_glob else []
        if not files:
            raise FileNotFoundError(f"No file matches {text}." if is_glob else f"{text} not found.")
    files.sort(key=lambda file: file.path)
    return [Source(prefix + file.path, filesystem, file.path, file.size) for file in files]


def _url_prefix(url: str, path: str) -> str:
    return url.rstrip("/").removesuffix(path.rstrip("/"))


def _is_glob(path: str) -> bool:
    return any(character in path for character in "*?[")


def _is_data(name: str) -> bool:
    return not any(fnmatchcase(name, pattern) for pattern in _NOT_DATA)


def _files_below(filesystem: fs.FileSystem, folder: str) -> Iterator[fs.FileInfo]:
    for info in filesystem.get_file_info(fs.FileSelector(folder, recursive=True)):
        if info.is_file and all(map(_is_data, info.path[len(folder) :].split("/"))):
            yield info


def _glob(filesystem: fs.FileSystem, pattern: str) -> Iterator[fs.FileInfo]:
    parts = pattern.split("/")
    first = next(i for i, part in enumerate(parts) if _is_glob(part))
    root = "/".join(parts[:first]) or "/"
    for info in _matches(filesystem, root, parts[first:]):
        yield from [info] if info.is_file else _files_below(filesystem, info.path)


def _matches(filesystem: fs.FileSystem, folder: str, parts: list[str]) -> Iterator[fs.FileInfo]:
    part, rest = parts[0], parts[1:]
    if part == "**" and rest:
        yield from _matches(filesystem, folder, rest)
    for info in filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True)):
        name, is_folder = info.base_name, info.type == fs.FileType.Directory
        asked_for = name == part or (part[:1] in "._" and name[:1] == part[:1])
        if not (name == part or fnmatchcase(name, part)) or not (asked_for or _is_data(name)):
            continue
        if not rest and (is_folder or info.is_file):
            yield info
        elif is_folder:
            yield from _matches(filesystem, info.path, parts if part == "**" else rest)
