"""The lists of what is complete in an output. Nothing counts until its line is here."""

import json
from typing import NamedTuple

from tf_ps.errors import TableError
from tf_ps.releases.schedule import Pass, as_day
from tf_ps.releases.store import Store
from tf_ps.storage.json_text import parse_json

FILES = {
    "checkpoint": "donefile.txt",
    "base": "xbox_base_done.txt",
    "delta": "xbox_patch_done.txt",
}
LOCK_FILE = ".trainer"  # beside them, while a job writes there


class Entry(NamedTuple):
    """They sort in the order of the job."""

    at: Pass
    kind: str

    @property
    def folder(self) -> str:
        names = {"checkpoint": self.at.number, "base": "base", "delta": f"delta-{self.at.number}"}
        return f"{self.at.day_name}/{names[self.kind]}"


class Donefiles:
    def __init__(self, store: Store) -> None:
        self.output = store
        self._parsed: dict[str, tuple[bytes, list[Entry]]] = {}

    def entries(self, kind: str) -> list[Entry]:
        text = self.output.read(FILES[kind])
        known, entries = self._parsed.get(kind, (b"", []))
        if not text.startswith(known):
            known, entries = b"", []
        lines = filter(bytes.strip, text[len(known) :].splitlines())
        entries = entries + [self._parse(kind, line) for line in lines]
        self._parsed[kind] = text, entries
        return entries

    def releases(self) -> list[Entry]:
        """Bases and deltas."""
        deltas = self.entries("delta")  # first, so that each one's base is in the later reading
        return sorted(self.entries("base") + deltas)

    def record(self, entry: Entry, end_of_pass: int = 0) -> None:
        """`end_of_pass`, in seconds into the day, makes a delta's id."""
        if entry in self.entries(entry.kind):
            return
        at, path = entry.at, self.output.path(entry.folder)
        bases = [base.at for base in self.entries("base") if base.at <= at]
        key = (max(bases, default=at) if entry.kind != "base" else at).midnight
        if entry.kind == "checkpoint":
            line = f"{at.day_name}\t{key}\t{path}/\t{at.number or -1}\t0"
        else:
            fields = {
                "id": key if entry.kind == "base" else at.midnight + end_of_pass,
                "key": key,
                "input": f"{path}/000",
                "monitor_data": "",
                "day": at.day_name,
                "pass": at.number,
            }
            line = json.dumps({name: str(value) for name, value in fields.items()})
        lines = [*self._parsed[entry.kind][0].splitlines(), line.encode()]
        self.output.write(FILES[entry.kind], b"\n".join(lines) + b"\n")

    def _parse(self, kind: str, line: bytes) -> Entry:
        """By day and pass, and not by the path, so that an output can be moved."""
        try:
            if kind == "checkpoint":
                day, *_, number, _ = line.decode().split("\t")
            else:
                day, number = map(parse_json(line).__getitem__, ("day", "pass"))
            return Entry(Pass(as_day("day", day), max(int(number), 0)), kind)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise TableError(
                f"{self.output.path(FILES[kind])} has a line that tf_ps did not write: "
                f"{line[:200]!r}. Mend or remove it, or choose another output."
            ) from None
