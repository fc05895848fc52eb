"""Carries weights over to a network whose first layer has other slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Columns(NamedTuple):
    """A first layer's input: a block of one width for each slot, then a column for each number."""

    slots: Sequence[str]
    dense: Sequence[str]

    def places(self, rows: int) -> dict[tuple[str, int], int] | None:
        """The row of each (name, place in its block), or None if so many rows cannot be these."""
        width, rest = divmod(rows - len(self.dense), len(self.slots))
        if rest or width < 1:
            return None
        names = [(slot, i) for slot in self.slots for i in range(width)]
        return {name: row for row, name in enumerate(names + [(name, -1) for name in self.dense])}

    def difference(self, old: "Columns") -> str:
        now, before = [*self.slots, *self.dense], [*old.slots, *old.dense]
        changes = {
            "added": [name for name in now if name not in before],
            "removed": [name for name in before if name not in now],
        }
        said = [f"{what} {', '.join(names)}" for what, names in changes.items() if names]
        return "; ".join(said) or "reordered"


def carried(
    saved: NDArray[Any], old: Columns, fresh: NDArray[Any], new: Columns
) -> NDArray[Any] | None:
    """`fresh`, with the saved rows of the slots that stay. None if the two do not fit."""
    before, after = old.places(len(saved)), new.places(len(fresh))
    if before is None or after is None or saved.shape[1:] != fresh.shape[1:]:
        return None
    if max(place for _, place in before) != max(place for _, place in after):
        return None
    result = np.array(fresh)
    staying = [name for name in after if name in before]
    result[[after[name] for name in staying]] = saved[[before[name] for name in staying]]
    return result
