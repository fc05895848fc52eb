"""Questions about a saved table, answered from its files in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from tf_ps.errors import TableError
from tf_ps.protos.tf_ps_pb2 import Selection
from tf_ps.storage import parts, records
from tf_ps.storage.folder import Folder
from tf_ps.storage.records import Keys, Records

_Answer = TypeVar("_Answer")
_ATTEMPTS = 10


def most_shown(
    blocks: Iterable[Records], dtype: np.dtype[np.void], count: int, selection: Selection
) -> Records:
    """By falling show, and then by key. Raises `selection.min_show` as it goes."""

    def first(pieces: list[Records]) -> Records:
        # As bytes, which NumPy copies whole and not field by field.
        rows = np.concatenate([each.view(f"V{each.itemsize}") for each in pieces]).view(dtype)
        pieces.clear()
        return records.select(rows, np.lexsort((rows["key"], -rows["show"]))[:count])

    candidates, held = [np.zeros(0, dtype)], 0
    for block in blocks:
        candidates.append(records.select(block, block["show"] >= selection.min_show))
        held += len(candidates[-1])
        if held >= 2 * count:
            candidates, held = [first(candidates)], count
            selection.min_show = candidates[0]["show"][-1]
    return first(candidates)


class SavedRows:
    """`manifest` is that of the save which gave the last answer."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self.manifest = folder, folder.manifest()

    @property
    def _dtype(self) -> np.dtype[np.void]:
        return records.record_type(self.manifest.settings, False)

    def _answer(self, question: Callable[[], _Answer]) -> _Answer:
        """From one save. Where no lock keeps its files, a new save makes it start again."""
        for _ in range(_ATTEMPTS):
            with self._folder.reading() as self.manifest:
                try:
                    return question()
                except (OSError, TableError):
                    if self._folder.manifest() == self.manifest:
                        raise
        raise TableError(
            f"{self._folder.path} was saved again during each of {_ATTEMPTS} attempts to read it. "
            "Pause what saves to it."
        )

    def blocks(self) -> Iterator[Records]:
        return parts.read_all(self._folder, self.manifest)

    def stats(self) -> dict[str, Any]:
        return self._answer(self._stats)

    def _stats(self) -> dict[str, Any]:
        totals, by_slot = np.zeros(3), Counter[int]()
        for block in self.blocks():
            full = (block["stage"] == records.STAGE_FULL).sum()
            totals += full, block["show"].sum(), block["click"].sum()
            slots, rows = np.unique(block["slot"], return_counts=True)
            by_slot.update(dict(zip(slots.tolist(), rows.tolist(), strict=True)))
        manifest = self.manifest
        return {
            "kind": manifest.kind,
            "created": manifest.created,
            "rows": manifest.rows,
            "full_rows": int(totals[0]),
            "rows_by_slot": dict(sorted(by_slot.items())),
            "deletions": manifest.deletions.rows if manifest.deletions else 0,
            "file_bytes": sum(part.bytes for part in manifest.parts),
            "show": float(totals[1]),
            "click": float(totals[2]),
        }

    def top(self, count: int) -> pa.Table:
        self.manifest.settings.check_counts("`top`")
        rows = self._answer(lambda: most_shown(self.blocks(), self._dtype, count, Selection()))
        return records.to_arrow(rows, False)

    def rows(self, keys: Keys) -> pa.Table:
        def find() -> Any:
            found = (records.select(block, np.isin(block["key"], keys)) for block in self.blocks())
            return records.in_key_order(found, self._dtype)

        return self._answer(find)
