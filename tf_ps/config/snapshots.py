"""How Keras' and TensorFlow's saving carry a table."""

import os
from dataclasses import dataclass

from tf_ps.config.checks import integer, number, store


@dataclass(frozen=True, kw_only=True)
class Snapshots:
    """How Keras' saving carries a table.

    A small table goes inside the saved file. A larger one is checkpointed, and the file names the
    checkpoint.

    Args:
        inline_bytes: Up to this many bytes of rows, the file is self-contained.
        directory: Where the checkpoints of a larger table go: a local path or a store's URL.
        keep: How many of those are kept for a path that is saved to again. None keeps all.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> snapshots = tf_ps.Snapshots(inline_bytes=0, directory="checkpoints", keep=5)
        >>> tf_ps.Table("ads", dim=4, snapshots=snapshots).snapshots.keep
        5
    """

    inline_bytes: int = 256 << 20
    directory: str = "tf_ps_snapshots"
    keep: int | None = 3

    def __post_init__(self) -> None:
        store(self, inline_bytes=int(number("inline_bytes", self.inline_bytes, 0)))
        store(self, directory=os.fspath(self.directory))
        if self.keep is not None:
            store(self, keep=integer("keep", self.keep, 1, 2**31))
