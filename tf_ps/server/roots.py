"""The places where a server may read and write files."""

import os
from collections.abc import Iterable

from tf_ps.errors import TableError


class Roots:
    def __init__(self, roots: Iterable[str] = ()) -> None:
        self._roots = [_canonical(root).rstrip("/") + "/" for root in roots]

    def contain(self, path: str) -> bool:
        if "\0" in path or ".." in path.split("/") or not ("://" in path or os.path.isabs(path)):
            return False
        return any(f"{_canonical(path)}/".startswith(root) for root in self._roots)

    def check(self, path: str) -> str:
        if not self.contain(path):
            raise TableError(f"{path} is outside this server's --root.")
        return _canonical(path)


def _canonical(path: str) -> str:
    if path.lower().startswith("file://"):
        raise ValueError(f"Give {path} as a plain path.")
    # With links followed, or one could lead out of a root.
    return path if "://" in path else os.path.realpath(path)
