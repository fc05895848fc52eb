"""Labels: two classes, such as 0 and 1 or two words, or numbers, with or without a threshold."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tf_ps.data.examples import Array
from tf_ps.data.formats.cells import Cells
from tf_ps.data.formats.numbers import NumberStyle, is_missing, readings
from tf_ps.data.layout import Layout, listing
from tf_ps.data.progress import quote

_POSITIVE = ("1", "true", "yes")
_NEGATIVE = ("0", "-1", "false", "no")
_FOR_WORDS = "For two other values, name the positive one with --positive"
_FOR_NUMBERS = (
    "For ratings or amounts, name the least positive one with --label-threshold, or predict the "
    "number itself with --task regression"
)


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
    """Reads one label of one file, and refuses a third class."""

    def __init__(self, layout: Layout, name: str) -> None:
        self._column = layout.column(name)
        self._positive = None if layout.positive is None else spelling(layout.positive)
        self._negative = None if layout.negative is None else spelling(layout.negative)

    def of(self, cells: Cells) -> Array:
        values, threshold = cells.single(self._column.name), self._column.threshold
        if self._column.task == "binary" and threshold is None:
            return values.parsed(self._class)

        # The decimal mark is that of text. A column of floats is spelled with points.
        style = NumberStyle() if pa.types.is_floating(values.array.type) else cells.style

        def number(text: str) -> float:
            if is_missing(text):
                raise ValueError("is empty, but it is the label")
            if not readings(text):
                raise ValueError(f"has {quote(text)}, but this label must be a finite number")
            value = style.parse(text)
            # Compared before it is rounded to float32, where 4.1 is less than 4.1.
            return value if threshold is None else float(value >= threshold)

        labels = values.parsed(number)
        values.refuse(np.flatnonzero(np.isinf(labels)), lambda _: "is too large for float32")
        return labels

    def _class(self, text: str) -> float:
        """Raises ValueError with the end of a sentence about the cell."""
        label = spelling(text)
        if not label:
            raise ValueError("is empty, but it is the label")
        if self._positive is None:
            if not is_usual_label(label):
                raise ValueError(
                    f"has {quote(text)}, but a label is 0 or 1, -1 or 1, or true or false. "
                    + (_FOR_NUMBERS if readings(label) else _FOR_WORDS)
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
                f"{quote(self._negative)}" + (f". {_FOR_NUMBERS}" if readings(label) else "")
            )
        return 0.0
