"""Tells from a column's cells whether they are lists, and how those are written."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tf_ps.data.formats.numbers import is_missing, readings

_NUMBER = r"-?\d+(?:\.\d*)?(?:e[+-]?\d+)?"
_LITERAL = rf"""(?:{_NUMBER}|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|None|null|nan)"""
_SPACED = re.compile(rf"\[\s*{_LITERAL}(?:\s+{_LITERAL})+\s*\]")
_SHORT = re.compile(rf"\[\s*(?:{_LITERAL}|np\.\w+\(.*\))?\s*\]")
_CHARACTERS_TO_JUDGE = 200_000


class ListSyntax(NamedTuple):
    """`doubt` is a cell that may as well be one number or one category."""

    separator: str
    brackets: bool = False
    doubt: str | None = None


def find_list_syntax(
    cells: Sequence[str], separator: str, decimal_commas: bool = False
) -> ListSyntax | None:
    """`separator` is the one to expect. With `decimal_commas`, 12,65 is most likely a number."""
    cells = [cell for cell in cells if cell]
    if inside_brackets := _bracketed(cells):
        return ListSyntax(inside_brackets, brackets=True)
    # A stray separator in free text does not make a list.
    if 20 * sum(separator in cell for cell in cells) > len(cells):
        return ListSyntax(separator)
    joined = "".join(cells)
    for mark in filter(joined.__contains__, "|^;, "):
        judged = cells[: max(20, len(cells) * _CHARACTERS_TO_JUDGE // len(joined))]
        if found := _separated([c for c in judged if not is_missing(c)], mark, decimal_commas):
            return found
    return None


def _bracketed(cells: Sequence[str]) -> str | None:
    lists = [cell for cell in cells if cell[0] == "[" and cell[-1] == "]"]
    if not lists or 2 * len(lists) <= sum(not is_missing(cell) for cell in cells):
        return None
    several = [cell for cell in lists if not _SHORT.fullmatch(cell)]
    if several and 2 * sum(bool(_SPACED.fullmatch(cell)) for cell in several) > len(several):
        return " "
    # [deleted] and [18-25] are categories.
    return "," if 20 * sum("," in cell for cell in several) >= len(several) else None


def _separated(cells: Sequence[str], mark: str, decimal_commas: bool) -> ListSyntax | None:
    several = [cell for cell in cells if mark in cell]
    if not several:
        return None
    rows = [[value.strip() for value in cell.split(mark)] for cell in cells]
    values = {value for row in rows for value in row if value}
    certain, doubtful = ListSyntax(mark), ListSyntax(mark, doubt=several[0])

    if all(re.fullmatch(_NUMBER, value) for value in values):
        if mark not in ", ":
            return certain
        # A few may be typing errors.
        if 5 * (others := sum(not readings(cell) for cell in several)) <= len(several):
            return None if not others and _are_numbers(rows, decimal_commas) else doubtful
        # Telephone numbers and postcodes have a fixed number of groups, or leading zeros.
        is_code = len({*map(len, rows)}) == 1 or any(re.match(r"0\d", value) for value in values)
        return doubtful if mark == " " and is_code else certain
    if 20 * len(several) <= len(cells):
        return None
    are_words = all(re.fullmatch(r"[\w.-]+", value) for value in values)
    if are_words and mark in "|^":
        return certain
    are_ids = are_words and all(re.search(r"\d", value) for value in values)
    # Lists combine a few values in many ways, whereas "New York" has more words than names.
    recur = len(values) < len(set(cells)) and len({*map(len, rows)}) > 1
    return doubtful if are_ids or recur or (are_words and mark == ";") else None


def _are_numbers(rows: Sequence[Sequence[str]], decimal_commas: bool) -> bool:
    """For cells that can all be read as one number."""
    later = {value for row in rows for value in row[1:]}
    if any(re.match(r"0\d|\d{3}\.", value) for value in later):
        return True
    alone = {row[0] for row in rows if len(row) == 1}
    return decimal_commas and not later <= alone
