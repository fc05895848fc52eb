"""A folder from which a word2vec run can go on. docs/word2vec.md has its layout."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tf_ps.storage import files
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.folder import Folder
from tf_ps.storage.json_text import MAX_BYTES, parse_json
from tf_ps.storage.replacing import replacing
from tf_ps.table.table import Table
from tf_ps.word2vec.vocabulary import Vocabulary

FORMAT, VERSION = "tf_ps.word2vec", 1


@dataclass(frozen=True)
class Position:
    """How far the chief has come."""

    passes: int = 0
    batches: int = 0  # of the pass that is under way
    steps: int = 0  # in all


@dataclass(frozen=True)
class Saved:
    position: Position
    recipe: dict[str, Any]  # what must stay the same for the position and the rows to make sense
    slot: int


class Checkpoint:
    """Saves go to two slots in turn. `run.json` names the whole one, and is replaced last."""

    def __init__(self, path: str, options: files.StorageOptions = None) -> None:
        self.path, self._options = path.rstrip("/") or path, options
        self._filesystem, self._inside = resolve(self.path, options)
        self.vocabulary_file, self._file = f"{self.path}/vocabulary.txt", f"{self.path}/run.json"

    def read(self) -> Saved | None:
        if not self._filesystem.get_file_info(f"{self._inside}/run.json").is_file:
            return None
        try:
            fields = parse_json(files.read(self._file, self._options, MAX_BYTES + 1))
            if (fields["format"], fields["version"]) == (FORMAT, VERSION):
                position = Position(**{key: int(n) for key, n in dict(fields["position"]).items()})
                return Saved(position, dict(fields["recipe"]), int(fields["slot"]))
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self._file} is damaged, or is not a word2vec run's.") from None
        raise ValueError(f"{self._file} was written by a newer tf_ps, or by another program.")

    def load(self, saved: Saved, tables: Mapping[str, Table]) -> None:
        for role, table in tables.items():
            table.storage_options = self._options
            table.load(self._folder(saved.slot, role).path)

    def save(
        self,
        position: Position,
        recipe: dict[str, Any],
        vocabulary: Vocabulary,
        tables: Mapping[str, Table],
    ) -> None:
        last = self.read()
        slot = 1 - last.slot if last else 0
        if last is None:
            self._check_holds_no_rows(tables)
        for role, table in tables.items():
            self._folder(slot, role).delete()  # what a save that died has left
            table.storage_options = self._options
            table.save(self._folder(slot, role).path)
        if last is None:
            vocabulary.save(self.vocabulary_file, storage_options=self._options)
        fields = {"format": FORMAT, "version": VERSION, **asdict(Saved(position, recipe, slot))}
        with replacing(self._file, self._options) as file:
            file.write(json.dumps(fields, indent=1).encode() + b"\n")
        for role in tables:
            self._folder(1 - slot, role).delete()

    def _check_holds_no_rows(self, tables: Mapping[str, Table]) -> None:
        """A run's first save is of empty tables, so rows belong to a run.json that went missing."""
        for folder in (self._folder(slot, role) for slot in (0, 1) for role in tables):
            if folder.has_manifest() and any(part.rows for part in folder.manifest().parts):
                raise ValueError(
                    f"{folder.path} holds trained rows, but {self._file} cannot be found. Put that "
                    "back, or choose another --checkpoint."
                )

    def _folder(self, slot: int, role: str) -> Folder:
        return Folder(f"{self.path}/{role}-{slot}", self._options)
