"""Finds the delimiter and the header of a CSV or TSV file, below whatever title it has."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tf_ps.data.formats.numbers import is_missing, readings
from tf_ps.data.io.text_blocks import MAX_LINE_BYTES
from tf_ps.data.layout import MAX_COLUMNS

DELIMITERS = ("\t", ";", ",", "|", "::")
# The parsers split at one character, so this one takes the place of MovieLens' two colons.
FOR_COLONS = "\x1f"
_ROWS_TO_COMPARE = 200


class Row(NamedTuple):
    last_line: int
    cells: list[str]


@dataclass(frozen=True)
class Sample:
    """The first rows of a file that are not blank, and the number of fields that most have."""

    delimiter: str
    rows: list[Row]
    width: int

    def header(self) -> int:
        """The index of the first row with about as many values as there are columns in use."""
        full = [row.cells for row in self.rows if len(row.cells) == self.width]
        in_use = sum(any(map(str.strip, column)) for column in zip(*full, strict=True))
        # An index column has no name.
        enough = max(in_use - 1, min(in_use, 2))
        return next((i for i, row in enumerate(self.rows) if filled(row.cells) >= enough), 0)

    def titles(self, starts_with_number: bool) -> int:
        """How many rows of a file without a header come before its data."""

        def is_title(row: Row) -> bool:
            may_be_data = len(row.cells) == self.width and not starts_with_number
            return not may_be_data and _looks_like_title(row.cells)

        return len(list(itertools.takewhile(is_title, self.rows)))

    def ends_with_delimiter(self) -> bool:
        return not any(row.cells[-1].strip() for row in self.rows if len(row.cells) == self.width)

    def width_below(self, header: int) -> int:
        """The header's width, unless it and the rows differ only by a delimiter at their end."""
        names, rows = self.rows[header].cells, [row.cells for row in self.rows[header + 1 :]]
        widths = {len(cells) for cells in rows}
        if len(widths) == 1:
            (width,) = widths
            if not filled(names[width:]) and not any(filled(row[len(names) :]) for row in rows):
                return width
        return len(names)


def csv_reader(lines: Any, delimiter: str, quotes: bool, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
        strict=strict,
    )


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def take_sample(
    text: str,
    delimiter: str | None,
    quotes: bool,
    recognises: Callable[[Sample], bool],
    rows: int = _ROWS_TO_COMPARE,
    keep_blank: bool = False,
    candidates: Sequence[str] = DELIMITERS,
) -> Sample:
    """Splits at a delimiter under which the caller `recognises` the file, else the steadiest."""
    if delimiter is None and (declared := re.match(r'"?sep=(.)"?\n', text)):
        delimiter = declared[1] if declared[1].isascii() else None
    if delimiter is None:
        samples = [_split(text, each, quotes, _ROWS_TO_COMPARE, keep_blank) for each in candidates]
        delimiter = max(
            samples,
            key=lambda sample: (
                1 < sample.width <= MAX_COLUMNS and recognises(sample),
                sum(len(row.cells) == sample.width > 1 for row in sample.rows),
                not sample.rows,  # there is nothing but this delimiter
                # One column alone: a comma leaves its quoted cells whole.
                sample.width == 1 and sample.delimiter == ",",
            ),
        ).delimiter
    return _split(text, delimiter, quotes, rows, keep_blank)


def _split(text: str, delimiter: str, quotes: bool, most: int, keep_blank: bool) -> Sample:
    if delimiter == "::":
        lines = (line.replace("::", FOR_COLONS) for line in _lines(text))
        reader = csv_reader(lines, FOR_COLONS, quotes=False, strict=False)
    else:
        reader = csv_reader(_lines(text), delimiter, quotes, strict=False)
    rows = []
    try:
        for cells in (row or [""] for row in reader):
            if (keep_blank or any(map(str.strip, cells))) and not (
                reader.line_num == 1 and cells[0].startswith("sep=")
            ):
                rows.append(Row(reader.line_num, cells))
            if len(rows) == most:
                break
    except csv.Error:
        pass  # An endless quoted cell. Reading the file will report its line.
    widths = Counter(len(row.cells) for row in rows)
    return Sample(delimiter, rows, max(widths, key=lambda w: (widths[w], w), default=0))


def _lines(text: str) -> Iterator[str]:
    start = 0
    while end := text.find("\n", start) + 1:
        yield text[start:end]
        start = end


def _looks_like_title(cells: Sequence[str]) -> bool:
    first = cells[0].strip()
    is_text = not is_missing(first) and not readings(first)
    return is_text and (first.startswith("#") or filled(cells) == 1)
