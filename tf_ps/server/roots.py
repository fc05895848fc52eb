"""The places where a server may read and write files."""

import os
from collections.abc import Iterable

from tf_ps.errors import TableError
from tf_ps.storage.filesystem import is_url


class Roots:
    def __init__(self, roots: Iterable[str] = (), private: Iterable[str] = ()) -> None:
        """`private`: the server's own files and folders, which stay closed even under a root."""
        self._roots, self._private = (
            # A shell leaves the ~ of --flag=~/path, which some flags expand and others do not.
            tuple(
                _canonical(spelling).rstrip("/") + "/"
                for path in paths
                for spelling in {path, os.path.expanduser(path)}
            )
            for paths in (roots, private)
        )

    def contain(self, path: str) -> bool:
        return self._admit(path) is not None

    def check(self, path: str) -> str:
        if (admitted := self._admit(path)) is None:
            raise TableError(f"{path} is outside this server's --root.")
        return admitted

    def _admit(self, path: str) -> str | None:
        if "\0" in path or ".." in path.split("/") or not (is_url(path) or os.path.isabs(path)):
            return None
        real = _canonical(path)
        inside = f"{real}/".startswith(self._roots) and not f"{real}/".startswith(self._private)
        return real if inside else None


def _canonical(path: str) -> str:
    if path.lower().startswith("file://"):
        raise ValueError(f"Give {path} as a plain path.")
    # With links followed, or one could lead out of a root.
    return path if is_url(path) else os.path.realpath(path)
