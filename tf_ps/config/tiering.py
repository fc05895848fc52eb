"""tf_ps.Tiering."""

import os
from dataclasses import dataclass

from tf_ps.config.checks import number, store


@dataclass(frozen=True)
class Tiering:
    """Keeps the often-used rows in memory, and the others on disk. It changes no result.

    Args:
        memory_bytes: For the rows in memory, over all servers. Each key on disk takes about 13
            bytes of memory more.
        directory: For an embedded table: a folder on a local SSD. By default TMPDIR, or /var/tmp.
            It is not saved with the table. A server uses its own directory.

    Raises:
        ValueError: `memory_bytes` is negative, or `directory` is not a local folder.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, tiering=tf_ps.Tiering(100_000, "cold"))
        >>> table.assign(np.arange(1, 50_001), np.ones((50_000, 4)))
        >>> table.stats()["rows_on_disk"] > 40_000, table.lookup([7]).tolist()
        (True, [[1.0, 1.0, 1.0, 1.0]])
    """

    memory_bytes: int
    directory: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        store(self, memory_bytes=int(number("memory_bytes", self.memory_bytes, 0, 2.0**63)))
        if self.directory is None:
            return
        path = os.fspath(self.directory)
        if not isinstance(path, str) or not path or "://" in path or "\0" in path:
            raise ValueError(f"`directory` must be a local folder, but is {self.directory!r}.")
        store(self, directory=os.path.abspath(os.path.expanduser(path)))
