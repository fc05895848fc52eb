"""Finds a column by its name, however a header spells it."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from tf_ps.data.layout import listing
from tf_ps.data.progress import quote

_RECBOLE_NAME = re.compile(r"(?s)(.+):(token|token_seq|float|float_seq)")


def name_and_type(name: str) -> tuple[str, str | None]:
    """RecBole's headers give each column a type, as in "rating:float"."""
    typed = _RECBOLE_NAME.fullmatch(name)
    return (typed[1], typed[2]) if typed else (name, None)


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """One spelling for "Site ID", "site-id", "site_id" and "site_id:token"."""
    name, _ = name_and_type(unicodedata.normalize("NFKC", name).strip().casefold())
    return re.sub(r"[\s_-]+", "_", name)


class Header:
    def __init__(self, names: Sequence[str], file: str) -> None:
        self.names, self._file = [name.strip() for name in names], file
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._positions.setdefault(plain(name), []).append(position)

    def __contains__(self, name: str) -> bool:
        return plain(name) in self._positions

    def position(self, name: str) -> int:
        alike = self._positions.get(plain(name), [])
        found = [i for i in alike if self.names[i] == name] or alike
        if not found:
            raise ValueError(
                f"{self._file} has no column {quote(name)}. Its columns are {listing(self.names)}."
            )
        if len(found) > 1:
            raise ValueError(
                f"{self._file}: columns {found[0] + 1} and {found[1] + 1} are both named "
                f"{quote(name)}. Rename one."
            )
        return found[0]

    def positions(self, names: Sequence[str]) -> dict[str, int]:
        found = {name: self.position(name) for name in names}
        taken: dict[int, str] = {}
        for name, position in found.items():
            if (other := taken.setdefault(position, name)) != name:
                raise ValueError(
                    f"{self._file} has one column for both {quote(other)} and {quote(name)}. "
                    "Add the other."
                )
        return found
