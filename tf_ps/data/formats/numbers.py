"""Numbers as people write them: with decimal commas, grouped digits, and words for "missing"."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tf_ps.data.progress import quote

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")

_MISSING_IN_ANY_CASE = {word.lower() for word in MISSING}
_SPACES_IN_NUMBERS = " '\u2019\xa0\u202f"


def _syntax(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_SPACES_IN_NUMBERS}]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


_SYNTAX = {".": _syntax(".", ","), ",": _syntax(",", ".")}


def is_missing(text: str) -> bool:
    return text.strip().lower() in _MISSING_IN_ANY_CASE


def readings(text: str) -> dict[str, float]:
    """The value of `text` under each decimal mark that makes it a number."""
    text = text.strip().replace("\u2212", "-")
    return {
        mark: float(re.sub(f"[^0-9eE+{mark}-]", "", text).replace(",", "."))
        for mark, syntax in _SYNTAX.items()
        if syntax.fullmatch(text)
    }


def find_decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that most of the unambiguous cells use."""
    marked = (readings(cell) for cell in set(cells) if "." in cell or "," in cell)
    votes = Counter(next(iter(found)) for found in marked if len(found) == 1)
    return max(sorted(votes), key=votes.__getitem__, default=None)


@dataclass(frozen=True)
class NumberStyle:
    """The decimal mark of a file, if known.

    Where it is not, 1,234 is refused; so is 1.234 if `doubt_points`, as in a file with semicolons.
    """

    mark: str | None = "."
    doubt_points: bool = False

    @property
    def has_points(self) -> bool:
        return self.mark == "." or (self.mark is None and not self.doubt_points)

    def parse(self, text: str) -> float:
        """NaN for a missing value. Raises ValueError with the end of a sentence about the cell."""
        if is_missing(text):
            return math.nan
        found = readings(text)
        if not found:
            raise ValueError(
                f"has {quote(text)}, which is not a finite number. "
                "If the column holds categories, name it with --categorical"
            )
        if self.mark in found:
            return found[self.mark]
        if self.mark is not None:
            raise ValueError(
                f"has {quote(text)}, but the file's decimal mark is {self.mark!r}. "
                "Use one mark throughout, and name it with --decimal"
            )
        if len(set(found.values())) == 1 or ("," not in text and not self.doubt_points):
            return next(iter(found.values()))
        raise ValueError(
            f"has {quote(text)}, which may be {found['.']:g} or {found[',']:g}. "
            "Name the decimal mark with --decimal . or --decimal ,"
        )
