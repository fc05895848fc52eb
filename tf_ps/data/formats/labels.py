"""Labels: 0 and 1, -1 and 1, true and false, or two words of which one is named positive."""

import re
from collections import Counter
from collections.abc import Iterable

from tf_ps.data.layout import Layout, listing
from tf_ps.data.progress import quote

_POSITIVE = ("1", "true", "yes")
_NEGATIVE = ("0", "-1", "false", "no")


def spelling(label: str) -> str:
    """One spelling for " TRUE" and "true", and for "+1", "1.0" and "1"."""
    label = label.strip().casefold().replace("\u2212", "-")
    whole = re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0+)?(?:e\+?0+)?", label, re.ASCII)
    return str(int(whole[1])) if whole else label


def is_usual_label(label: str) -> bool:
    return spelling(label) in _POSITIVE + _NEGATIVE


def find_negative(sample: Iterable[str], positive: str, where: str) -> str | None:
    """The commonest label in `sample` beside `positive`."""
    counts = Counter(filter(None, map(spelling, sample)))
    others = [label for label, _ in counts.most_common() if label != spelling(positive)]
    if len(others) > 1 and spelling(positive) not in counts:
        raise ValueError(
            f"{where} has the labels {listing(others)}, but not {quote(positive)}. "
            "Name one of them with --positive."
        )
    return next(iter(others), None)


class Labels:
    """Reads the labels of one file, and refuses a third class."""

    def __init__(self, layout: Layout) -> None:
        self._positive = None if layout.positive is None else spelling(layout.positive)
        self._negative = None if layout.negative is None else spelling(layout.negative)

    def parse(self, text: str) -> float:
        """Raises ValueError with the end of a sentence about the cell."""
        label = spelling(text)
        if not label:
            raise ValueError("is empty, but it is the label")
        if self._positive is None:
            if not is_usual_label(label):
                raise ValueError(
                    f"has {quote(text)}, but a label is 0 or 1, -1 or 1, or true or false. "
                    "For two other values, name the positive one with --positive"
                )
            if label in _POSITIVE:
                return 1.0
            label = label if label == "-1" else "0"
        elif label == self._positive:
            return 1.0
        self._negative = self._negative or label
        if label != self._negative:
            raise ValueError(
                f"has {quote(text)}, a third label beside {quote(self._positive or '1')} and "
                f"{quote(self._negative)}"
            )
        return 0.0
