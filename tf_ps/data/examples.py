"""Parsed examples as NumPy arrays: what every format is read into."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Lists:
    """`counts[example, slot]` of the `values` belong to each slot, one example after the other."""

    values: Array
    counts: Array

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.counts.nbytes

    @cached_property
    def _starts(self) -> Array:
        return offsets_of(self.counts.sum(axis=1))

    def __getitem__(self, rows: slice | Array) -> "Lists":
        starts = self._starts
        if isinstance(rows, slice):
            begin, end, _ = rows.indices(len(self))
            return Lists(self.values[starts[begin] : starts[end]], self.counts[begin:end])
        sizes = starts[rows + 1] - starts[rows]
        moved = offsets_of(sizes)
        positions = np.repeat(starts[rows] - moved[:-1], sizes) + np.arange(moved[-1])
        return Lists(self.values.take(positions), self.counts.take(rows, axis=0))

    def last(self, limits: Array) -> "Lists":
        """With no more than the last `limits[slot]` values of each list."""
        sizes, kept = self.counts.ravel(), np.minimum(self.counts, limits).astype(self.counts.dtype)
        firsts = np.repeat(offsets_of(sizes)[1:] - kept.ravel(), sizes)
        return Lists(self.values[np.arange(len(self.values)) >= firsts], kept)

    def of_slot(self, slot: int) -> list[Array]:
        """Each example's values."""
        bounds = offsets_of(self.counts)
        lists = range(slot, self.counts.size, self.counts.shape[1])
        return [self.values[bounds[i] : bounds[i + 1]] for i in lists]


@dataclass(frozen=True)
class Examples:
    """The features under their names in a batch, and "label" and "weight" where there are any."""

    parts: dict[str, Any]

    def __len__(self) -> int:
        return len(self.parts["ids"])

    def __getitem__(self, rows: slice | Array) -> "Examples":
        """`rows` is a slice without a step, or an array of indices."""
        return Examples({name: part[rows] for name, part in self.parts.items()})


def offsets_of(sizes: Array) -> Array:
    offsets = np.zeros(sizes.size + 1, np.int64)
    np.cumsum(sizes.ravel(), out=offsets[1:])
    return offsets


def concatenate(pieces: Sequence[Examples]) -> Examples:
    if len(pieces) == 1:
        return pieces[0]
    parts: dict[str, Any] = {}
    for name in pieces[0].parts:
        each = [piece.parts[name] for piece in pieces]
        if isinstance(each[0], Lists):
            values, counts = [x.values for x in each], [x.counts for x in each]
            parts[name] = Lists(np.concatenate(values), np.concatenate(counts))
        else:
            parts[name] = np.concatenate(each)
    return Examples(parts)


def in_multiples(pieces: Iterable[Examples], size: int, least_bytes: int) -> Iterator[Examples]:
    """The same examples in pieces whose lengths, but for the last, are multiples of `size`."""
    waiting: list[Examples] = []
    count = nbytes = 0
    for piece in pieces:
        waiting.append(piece)
        count += len(piece)
        nbytes += sum(part.nbytes for part in piece.parts.values())
        if count >= size and nbytes >= least_bytes:
            joined, whole = concatenate(waiting), count - count % size
            yield joined[:whole]
            count, nbytes = count - whole, 0
            waiting = [joined[whole:]] if count else []
    if count:
        yield concatenate(waiting)


def shuffled(
    pieces: Iterable[Examples], buffer: int, random: np.random.Generator
) -> Iterator[Examples]:
    """Gathers `buffer` examples, passes on a random half, and so on."""
    waiting: list[Examples] = []
    count = 0
    for piece in pieces:
        waiting.append(piece)
        count += len(piece)
        if count >= buffer:
            pool, order = concatenate(waiting), random.permutation(count)
            count = buffer // 2
            waiting = [pool[np.sort(order[:count])]]
            yield from in_order(pool, order[count:])
    if count:
        yield from in_order(concatenate(waiting), random.permutation(count))


def in_order(examples: Examples, order: Array) -> Iterator[Examples]:
    """The examples at the indices `order`, a few at a time, so that no second copy is held."""
    step = 8192
    for begin in range(0, len(order), step):
        yield examples[order[begin : begin + step]]
