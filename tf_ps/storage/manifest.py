"""The JSON file that makes a folder of parts a checkpoint or an export. docs/saving.md has it."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from typing import Any

from tf_ps.config.checks import number
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import TableError
from tf_ps.storage.json_text import parse_json

# pandas and pyarrow skip names that start with "_" when they read a folder.
FILE_NAME = "_manifest.json"
FORMAT, VERSION = "tf_ps", 2


@dataclass(frozen=True)
class File:
    name: str
    rows: int
    bytes: int
    sha256: str
    # It holds keys of server `server` of `servers` only.
    server: int = 0
    servers: int = 1

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise ValueError(f"{self.name!r} is not the name of a file in the folder")
        counts = self.rows, self.bytes, self.server, self.servers
        if not all(isinstance(count, int) and 0 <= count < 2**63 for count in counts):
            raise ValueError(f"the sizes of {self.name} are not whole numbers")
        if self.server >= self.servers:
            raise ValueError(f"{self.name} is from server {self.server} of {self.servers}")

    def overlaps(self, server: int, servers: int) -> bool:
        starts_before_end = self.server * servers < (server + 1) * self.servers
        return starts_before_end and server * self.servers < (self.server + 1) * servers


@dataclass(frozen=True)
class Halvings:
    """The clock of a table's `dense_decay`, as in protos/tf_ps.proto."""

    wide: float
    vector: float

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            number(f"halvings.{name}", value, 0, 1e18)


@dataclass(frozen=True)
class Manifest:
    kind: str  # checkpoint, base, delta or hot
    id: str
    table: str
    settings: TableSettings
    created: str = field(default_factory=lambda: datetime.now(timezone.utc).isoformat())
    parts: list[File] = field(default_factory=list)
    deletions: File | None = None
    parent: str = ""  # of a delta
    step: int = 0
    last_export: str = ""
    last_applied: str = ""
    halvings: Halvings | None = None  # if the parts have stamps

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def encode(self) -> bytes:
        fields = {
            "format": FORMAT,
            "version": VERSION,
            **vars(self),
            "settings": self.settings.portable().to_json(),
            "rows": self.rows,
            "parts": [asdict(part) for part in self.parts],
            "deletions": self.deletions and asdict(self.deletions),
            "halvings": self.halvings and asdict(self.halvings),
        }
        if not (self.halvings or self.settings.has_dense_decay):  # earlier releases can read it
            fields["version"] = 1
            del fields["halvings"]
        return json.dumps({**fields, "sha256": _checksum(fields)}, indent=1).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes, path: str) -> "Manifest":
        try:
            fields = parse_json(data)
            check_format(fields, FORMAT, VERSION, path)
            if fields.pop("sha256") != _checksum(fields):
                raise TableError(f"{path} is damaged or altered: its checksum does not match.")
            del fields["format"], fields["version"], fields["rows"]
            fields["settings"] = TableSettings.from_json(fields["settings"])
            fields["parts"] = [File(**part) for part in fields["parts"]]
            fields["deletions"] = fields["deletions"] and File(**fields["deletions"])
            if fields.get("halvings") is not None:
                fields["halvings"] = Halvings(**fields["halvings"])
            return cls(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise TableError(f"{path} is damaged, or not a tf_ps manifest: {error}") from None


def _checksum(fields: dict[str, Any]) -> str:
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def check_format(fields: dict[str, Any], name: str, version: int, path: str) -> None:
    """Raises ValueError for another format, and TableError for a later version of this one."""
    if fields["format"] != name:
        raise ValueError(f"its format is {fields['format']!r}")
    if fields["version"] > version:
        raise TableError(
            f"{path} has format version {fields['version']}, which is newer than the "
            f"version {version} that this tf_ps reads. Upgrade tf_ps."
        )
