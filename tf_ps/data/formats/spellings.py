"""Notices signs that a spreadsheet has rewritten a table in a way that changes its meaning.

None of them is certain, so each is a warning.
"""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tf_ps.data.formats.list_syntax import find_list_syntax
from tf_ps.data.io.text_blocks import Block
from tf_ps.data.layout import Column
from tf_ps.data.progress import quote

_logger = logging.getLogger("tf_ps")

_INTEGER = re.compile(r"-?\d+([.,](00?|0{4,}))?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,' \xa0\u202f]\d{3})+")
_ODD_NEGATIVE = re.compile(r"\u2212\d+|\(\d+\)|\d+-")
_DATE = re.compile(r"(\d{4}|\d\d?)([-./])\d\d?\2(\d{4}|\d\d?)(?=$|[ T])")
_TOTAL = re.compile(rb'[\s,;"]*(grand )?(total|sum)\b', re.IGNORECASE)


def common_form(cells: Iterable[str]) -> str | None:
    """Either "integer" or a date's form such as "9999-9-9", if nearly all the cells have it."""
    forms = Counter(_form(cell.strip()) for cell in cells if cell.strip())
    form, count = forms.most_common(1)[0] if forms else (None, 0)
    return form if count >= 0.99 * forms.total() else None


def warn_if_respelled(name: str, form: str, cells: Sequence[str], file: str) -> None:
    """A category that is written another way gets another key."""
    cells = [cell.strip() for cell in cells if cell.strip()]
    if form == "integer":
        odd = [cell for cell in cells if _GROUPED.fullmatch(cell) or _ODD_NEGATIVE.fullmatch(cell)]
    else:
        odd = [] if any(_form(cell) == form for cell in cells) else cells
    if odd:
        _logger.warning(
            "%s: column %s has %s, but held %s when the layout was made. Written another way, a "
            "value is another category. Save the column as it was.",
            *(file, quote(name), quote(odd[0])),
            "plain whole numbers" if form == "integer" else f"dates like {form}",
        )


def warn_if_listed_otherwise(
    column: Column, separator: str, cells: Sequence[str], file: str
) -> None:
    """A list that is written another way is not split."""
    separator = column.separator or separator
    found = find_list_syntax(cells, separator)
    if found is None or found.doubt or found[:2] == (separator, column.brackets):
        return
    if odd := [
        cell for cell in cells if found.separator in cell or found.brackets > column.brackets
    ]:
        _logger.warning(
            "%s: column %s has %s, but the layout's lists are split at %r%s. Write them that way, "
            "or make a layout with another --separator.",
            *(file, quote(column.name), quote(max(odd, key=len)), separator),
            " within brackets" if column.brackets else "",
        )


def warn_of_possible_list(name: str, cell: str, separator: str, numeric: bool, file: str) -> None:
    _logger.warning(
        "%s: column %s has %s, which is read as one %s. If it is a list, use --separator %s. "
        "If not, name the column with %s.",
        *(file, quote(name), quote(cell), "number" if numeric else "category"),
        *(shlex.quote(f"{name}={separator}"), "--numeric" if numeric else "--categorical"),
    )


def warn_if_grouped(name: str, cells: Sequence[str], file: str) -> None:
    """Ids with thousands separators look like fractions, and so like a numeric column."""
    grouped = [cell for cell in cells if _GROUPED.fullmatch(cell)]
    short = sum(1 for cell in cells if re.fullmatch(r"-?\d{1,3}", cell))
    if grouped and short and len(grouped) + short == len(cells):
        _logger.warning(
            "%s: column %s is read as numbers because of values like %s. If those are ids with "
            "thousands separators, save them without.",
            *(file, quote(name), quote(grouped[0])),
        )


def warn_of_total_row(blocks: Iterable[Block], file: str) -> Iterator[Block]:
    last = b""
    for block in blocks:
        yield block
        last = block.text[-10_000:].rstrip().rpartition(b"\n")[2] or last
    if _TOTAL.match(last):
        _logger.warning("%s ends with a row that looks like a total, and is read as data.", file)


def _form(cell: str) -> str | None:
    if date := _DATE.match(cell):
        return re.sub(r"\d+", lambda digits: "9999" if len(digits[0]) == 4 else "9", date[0])
    return "integer" if _INTEGER.fullmatch(cell) else None
