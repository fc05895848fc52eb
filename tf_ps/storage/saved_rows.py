"""Questions about a saved table, answered from its files in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tf_ps.protos.tf_ps_pb2 import Part, Selection
from tf_ps.storage import parts, records
from tf_ps.storage.folder import Folder
from tf_ps.storage.records import Keys, Records


def most_shown(blocks: Iterable[Records], dtype: Any, count: int, selection: Selection) -> Records:
    """By falling show, and then by key. Raises `selection.min_show` as it goes."""

    def first(rows: Records) -> Records:
        return records.select(rows, np.lexsort((rows["key"], -rows["show"]))[:count])

    best = np.zeros(0, dtype)
    for block in blocks:
        best = np.concatenate([best, records.select(block, block["show"] >= selection.min_show)])
        if len(best) >= 2 * count:
            best = first(best)
            selection.min_show = best["show"][-1]
    return first(best)


class SavedRows:
    def __init__(self, folder: Folder) -> None:
        self._folder, self.manifest = folder, folder.manifest()
        self._dtype = records.record_type(self.manifest.settings, False)

    def _blocks(self) -> Iterator[Records]:
        settings, options = self.manifest.settings, self._folder.options
        for file in self.manifest.parts:
            path = self._folder.file(file.name)
            part = Part(path=path, rows=file.rows, bytes=file.bytes, sha256=file.sha256)
            parts.verify(part, settings, False, options)
            yield from parts.read(path, settings, False, options)

    def stats(self) -> dict[str, Any]:
        totals, by_slot = np.zeros(3), Counter[int]()
        for block in self._blocks():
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

    def top(self, count: int) -> Any:
        return records.to_arrow(most_shown(self._blocks(), self._dtype, count, Selection()), False)

    def rows(self, keys: Keys) -> Any:
        found = (records.select(block, np.isin(block["key"], keys)) for block in self._blocks())
        return records.in_key_order(found, self._dtype)
