"""The order in which each of PaddlePaddle's accessors writes a row.

A saved table does not name its accessor, and some write lines of equal length, so the values tell.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger("tf_ps")

COUNTERS = ("slot", "unseen_days", "delta_score", "show", "click")
_SLOT_LAST = ("key", *COUNTERS[1:], "embed_w", "embed_state", "slot")
# The fields of every line, and those that follow once the key has earned a vector.
ORDERS = {
    "CtrCommonAccessor": (
        ("key", *COUNTERS, "embed_w", "embed_state"),
        ("embedx_w", "embedx_state"),
    ),
    "CtrDoubleAccessor": (_SLOT_LAST, ("embedx_state", "embedx_w")),
    "CtrDymfAccessor": ((*_SLOT_LAST, "mf_dim"), ("embedx_state", "embedx_w")),
}

Fields = dict[str, NDArray[np.float64]]
Mask = NDArray[np.bool_]


class Lines(NamedTuple):
    keys: NDArray[np.uint64]
    lengths: NDArray[np.int32]
    numbers: NDArray[np.float64]  # of all lines, one after the other


@dataclass(frozen=True)
class Accessor:
    """`widths` has the fields that are not one number. `squares` names those that sum squares."""

    name: str
    widths: dict[str, int]
    squares: Sequence[str]

    @property
    def lengths(self) -> tuple[int, int]:
        """Of a line without a vector, and of one with."""
        always, vector = (sum(self.widths.get(f, 1) for f in part) for part in ORDERS[self.name])
        return always, always + vector

    def split(self, lines: Lines) -> Fields:
        """A matrix for each field, with zeros where a line is too short."""
        columns = np.arange(self.lengths[1])
        present = columns < lines.lengths[:, None]
        starts = np.cumsum(lines.lengths) - lines.lengths
        values = np.zeros(present.shape)
        values[present] = lines.numbers[(starts[:, None] + columns)[present]]
        names = [name for part in ORDERS[self.name] for name in part]
        ends = np.cumsum([self.widths.get(name, 1) for name in names])
        return dict(zip(names, np.split(values, ends[:-1], 1), strict=True))

    def violations(self, lines: Lines, fields: Fields) -> dict[str, Mask]:
        """For each thing that this accessor never writes, the lines that have it."""
        found = {
            "slot is not a whole number": fields["slot"] % 1 != 0,
            "unseen_days is not a whole number": fields["unseen_days"] % 1 != 0,
            "unseen_days is negative": fields["unseen_days"] < 0,
            **{f"{name}, a sum of squares, is negative": fields[name] < 0 for name in self.squares},
        }
        if "mf_dim" in fields:
            has_vector = lines.lengths[:, None] == self.lengths[1]
            dim, wanted = fields["mf_dim"], self.widths["embedx_w"]
            found["mf_dim is not the table's dim"] = (dim % 1 != 0) | has_vector & (dim != wanted)
        return {problem: mask.any(1) for problem, mask in found.items()}


@dataclass
class _Evidence:
    """Counts of the lines that speak against one accessor."""

    accessor: Accessor
    impossible: int = 0
    misplaced: int = 0
    odd_scores: int = 0

    def add(self, lines: Lines) -> None:
        fields = self.accessor.split(lines)
        wrong = list(self.accessor.violations(lines, fields).values())
        wrong.append(~np.isin(lines.lengths, self.accessor.lengths))
        self.impossible += int(np.any(wrong, 0).sum())
        # Unusual labels or coefficients can give these, but shifted columns do so on most lines.
        show, click = fields["show"], fields["click"]
        misplaced = (click < 0) | (click > show)
        if self.accessor.name == "CtrDoubleAccessor" and (dim := fields["embedx_w"].shape[1]) > 1:
            # CtrDymfAccessor's lines with one weight fewer are as long, and have mf_dim here.
            misplaced |= (fields["embedx_state"][:, :1] == dim - 1).any(1, keepdims=True)
        self.misplaced += int(misplaced.sum())
        self.odd_scores += int((fields["delta_score"] > show).sum())


def identify(accessors: Sequence[Accessor], blocks: Iterable[Lines], path: str) -> Accessor:
    """Reads until one is left. If none is, returns the nearest, whose reading names a bad line."""
    evidence, count = [_Evidence(accessor) for accessor in accessors], 0
    fitting = evidence
    for lines in blocks:
        count += len(lines.keys)
        for each in evidence:
            each.add(lines)
        fitting = [each for each in evidence if not each.impossible]
        if len(fitting) <= 1:
            break
    best = min(evidence, key=lambda each: (each.impossible, each.misplaced + each.odd_scores))
    name, way_out = best.accessor.name, f"`accessor` can name one of {', '.join(ORDERS)}."
    if fitting and 2 * best.misplaced > count:
        raise ValueError(
            f"{path} seems to have another dim than the table, or an accessor that tf_ps cannot "
            f"read: as rows of {name}, most have misplaced values, such as more clicks than "
            f"shows. If they are right, {way_out}"
        )
    if count and fitting and (len(fitting) > 1 or 2 * best.odd_scores > count):
        logger.warning(
            "%s is read as a table of %s, but its values leave doubt. %s", path, name, way_out
        )
    return best.accessor
