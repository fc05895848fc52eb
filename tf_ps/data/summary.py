"""Counts what a click log holds, in memory that does not grow with the log."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_ps.client.cluster import embedded
from tf_ps.data.examples import Array, Examples, Lists, offsets_of
from tf_ps.data.layout import Layout
from tf_ps.data.progress import Progress
from tf_ps.table.table import Table

_KEPT_PER_SLOT = 1 << 14
_KEPT_IN_ALL = 1 << 18
_COLD_INDEX_BYTES, _DISK_TO_ROWS = 13, 2.5
_INDEX_BYTES = 9  # for each key, at the index's mean load


class DistinctCounter:
    """Keeps the `size` smallest hashes: exact below that, then within about 1 / sqrt(size)."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._smallest = np.zeros(0, np.uint64)

    @property
    def exact(self) -> bool:
        return len(self._smallest) < self._size

    def add(self, hashes: Array) -> None:
        if not self.exact:
            hashes = hashes[hashes < self._smallest[-1]]
        if len(hashes):
            merged = np.sort(np.concatenate([self._smallest, hashes]))
            self._smallest = merged[np.append(True, merged[1:] != merged[:-1])][: self._size]

    def count(self) -> int:
        if self.exact:
            return len(self._smallest)
        return round((self._size - 1) * 2**64 / int(self._smallest[-1]))


@dataclass
class SlotSummary:
    name: str
    examples: int
    values: int
    distinct: DistinctCounter


@dataclass
class NumberSummary:
    name: str
    examples: int = 0
    minimum: float | None = None
    maximum: float | None = None

    def add(self, numbers: Array, examples: int) -> None:
        self.examples += examples
        if len(known := numbers[~np.isnan(numbers)]):
            low, high = float(known.min()), float(known.max())
            self.minimum = low if self.minimum is None else min(self.minimum, low)
            self.maximum = high if self.maximum is None else max(self.maximum, high)


class Summary:
    def __init__(self, layout: Layout) -> None:
        self.examples = 0
        self.label_sums = np.zeros(len(layout.labels))
        self.slots = [SlotSummary(n, 0, 0, DistinctCounter(_KEPT_PER_SLOT)) for n in layout.slots]
        self.numbers = [NumberSummary(name) for name in layout.dense + layout.floats]
        # Slot files may use one key in several slots, where it is one row of the table.
        self.keys = DistinctCounter(_KEPT_IN_ALL)

    def add(self, examples: Examples) -> None:
        parts = examples.parts
        self.examples += len(examples)
        if "label" in parts:
            self.label_sums += parts["label"].sum(axis=0, dtype=float)
        ids = parts["ids"]
        if not isinstance(ids, Lists):
            ids = Lists(ids[ids != 0], (ids != 0).astype(np.int32))
        hashes = Lists(_mixed(ids.values), ids.counts)
        self.keys.add(hashes.values)
        for slot, (values, present) in zip(self.slots, _by_slot(hashes), strict=True):
            slot.examples += present
            slot.values += len(values)
            slot.distinct.add(values)
        dense = parts["dense"].T if "dense" in parts else ()
        columns = [(column, int(np.count_nonzero(~np.isnan(column)))) for column in dense]
        columns += _by_slot(parts["floats"]) if "floats" in parts else ()
        for summary, (values, present) in zip(self.numbers, columns, strict=True):
            summary.add(values, present)


def report(layout: Layout, summary: Summary, progress: Progress, dim: int) -> dict[str, Any]:
    """What `tf-ps inspect --json` prints."""
    examples, keys = summary.examples, summary.keys.count()
    means = (summary.label_sums / examples).tolist()
    labels = [
        {"name": name, "task": task, "mean": mean}
        for (name, task), mean in zip(layout.tasks.items(), means, strict=True)
    ]
    return {
        "format": layout.format,
        "label": layout.label,
        "examples": examples,
        "skipped_lines": progress.skipped_lines,
        "label_rate": next((each["mean"] for each in labels if each["task"] == "binary"), None),
        "labels": labels,
        "slots": [
            {
                "name": slot.name,
                "coverage": slot.examples / examples,
                "values_per_example": slot.values / examples,
                "distinct": slot.distinct.count(),
                "distinct_is_exact": slot.distinct.exact,
            }
            for slot in summary.slots
        ],
        "numeric": [
            {
                "name": column.name,
                "coverage": column.examples / examples,
                "min": column.minimum,
                "max": column.maximum,
            }
            for column in summary.numbers
        ],
        "keys": keys,
        "keys_is_exact": summary.keys.exact,
        "dim": dim,
        **_sizes(keys, dim),
        "layout": json.loads(layout.to_json()),
    }


def _sizes(keys: int, dim: int) -> dict[str, int]:
    """Of the table that `tf-ps train` makes, and of that under each choice that saves memory."""

    def row_bytes(**choices: Any) -> int:
        table = Table("one_row", dim, wide=True, cluster=embedded(), **choices)
        table.assign([1], np.zeros((1, 1 + dim)))
        return table.stats()["row_bytes"]

    row = row_bytes()
    return {
        "table_bytes": keys * (row + _INDEX_BYTES),
        "bfloat16_bytes": keys * (row_bytes(precision="bfloat16") + _INDEX_BYTES),
        "int8_bytes": keys * (row_bytes(precision="int8") + _INDEX_BYTES),
        "int8_without_counts_bytes": keys
        * (row_bytes(precision="int8", counts=False) + _INDEX_BYTES),
        "tiered_memory_bytes": keys * (row + _INDEX_BYTES + 9 * _COLD_INDEX_BYTES) // 10,
        "tiered_disk_bytes": int(keys * row * _DISK_TO_ROWS),
    }


def _by_slot(lists: Lists) -> Iterable[tuple[Array, int]]:
    """Each slot's values, and how many examples have any."""
    rows, slots = lists.counts.shape
    owners = np.repeat(np.tile(np.arange(slots), rows), lists.counts.ravel())
    ordered = lists.values[np.argsort(owners.astype(np.min_scalar_type(slots)), kind="stable")]
    values = np.split(ordered, offsets_of(lists.counts.sum(axis=0))[1:-1])
    return zip(values, np.count_nonzero(lists.counts, axis=0).tolist(), strict=True)


def _mixed(keys: Array) -> Array:
    """Spreads keys evenly without merging any: each step can be undone."""
    mixed = keys.view(np.uint64)
    for _ in range(3):
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return mixed
