"""HDFS on which a failed call neither loses a file nor passes for its absence."""

import errno
import posixpath
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pyarrow import NativeFile, fs

_SPARE = ".tf_ps-replaced."  # in front, since a name's end tells its compression
_ATTEMPTS = 3


class Hdfs(fs.HadoopFileSystem):
    """HDFS cannot rename over a file, so pyarrow deletes the target first.

    Here the target is renamed aside instead, and stands in under its old name until the new file
    has arrived.
    """

    def move(self, src: str, dest: str) -> None:
        if self._stat(dest).type == fs.FileType.Directory:  # HDFS would move the file into it
            raise IsADirectoryError(errno.EISDIR, f"{dest} is a folder")
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if self._stat(dest).is_file and self._stat(src).is_file:
                    super().move(dest, _spare(dest))
                super().move(src, dest)
                break
            except OSError:  # other programs know nothing of the spare, so close the gap if we can
                if not attempts_left:
                    raise
        with suppress(OSError):
            if self._stat(_spare(dest)).is_file:
                super().delete_file(_spare(dest))

    def delete_file(self, path: str) -> None:
        found = [each for each in (_spare(path), path) if _exists(self._stat(each))]
        if not found:
            raise FileNotFoundError(errno.ENOENT, f"{path} does not exist")
        for each in found:
            super().delete_file(each)

    def open_input_stream(self, path: str, *args: Any, **kwargs: Any) -> NativeFile:
        opener = super().open_input_stream
        return _open(lambda each: opener(each, *args, **kwargs), path)

    def open_input_file(self, path: str) -> NativeFile:
        return _open(super().open_input_file, path)

    def get_file_info(
        self, wanted: str | list[str] | fs.FileSelector
    ) -> fs.FileInfo | list[fs.FileInfo]:
        if isinstance(wanted, fs.FileSelector):
            return self._list(wanted)
        if not isinstance(wanted, str):
            return [self.get_file_info(path) for path in wanted]
        for info in map(self._stat, _places(wanted)):
            if _exists(info):
                break
        return _named(info, wanted)

    def _stat(self, path: str) -> fs.FileInfo:
        """pyarrow reports any failed stat as "not found". A failed listing tells its cause."""
        stat = partial(super().get_file_info, path)
        for _ in range(_ATTEMPTS):
            if _exists(info := stat()):
                return info
            try:
                super().get_file_info(fs.FileSelector(path))
            except FileNotFoundError:
                return info
            except OSError:
                continue
        raise OSError(f"HDFS does not say whether {path} exists. Check its name node.")

    def _list(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        try:
            found = super().get_file_info(
                fs.FileSelector(selector.base_dir, recursive=selector.recursive)
            )
        except FileNotFoundError:
            if selector.allow_not_found and not _exists(self._stat(selector.base_dir)):
                return []
            raise
        listed = {info.path: info for info in found if not info.base_name.startswith(_SPARE)}
        for info in found:
            if info.base_name.startswith(_SPARE):
                path = posixpath.join(posixpath.dirname(info.path), info.base_name[len(_SPARE) :])
                listed.setdefault(path, _named(info, path))
        return list(listed.values())


def _spare(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, _SPARE + name)


def _places(path: str) -> tuple[str, str, str]:
    """The file again at the end, since a move may finish between the first two looks."""
    return path, _spare(path), path


def _open(opener: Callable[[str], NativeFile], path: str) -> NativeFile:
    *earlier, last = _places(path)
    for each in earlier:
        with suppress(FileNotFoundError):
            return opener(each)
    return opener(last)


def _exists(info: fs.FileInfo) -> bool:
    return info.type != fs.FileType.NotFound


def _named(info: fs.FileInfo, path: str) -> fs.FileInfo:
    return fs.FileInfo(path, info.type, mtime_ns=info.mtime_ns, size=info.size)
