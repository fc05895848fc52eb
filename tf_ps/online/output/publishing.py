"""Bases and deltas, which a job that was killed can publish again without harm.

After a restart the job trains its last passes again, and comes to releases that serving already
has. Those are never rewritten. The export is made aside instead, so that the table notes it as it
did before. If it differs from the recorded one, as it does after asynchronous workers, the table's
notes no longer say what serving has, and the next release carries that table whole.
"""

import logging
from collections.abc import Sequence
from datetime import datetime, time

import numpy as np

from tf_ps.errors import TableError
from tf_ps.online.config.publishing_settings import LiveRows, Publishing
from tf_ps.online.phase import Phase
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.releases.artefact import MANIFEST, Artefact, Draft, clear, save_id
from tf_ps.releases.donefiles import Donefiles, Entry
from tf_ps.releases.schedule import Pass, Schedule
from tf_ps.releases.store import Store
from tf_ps.storage.folder import Folder
from tf_ps.storage.saved_rows import SavedRows
from tf_ps.table import saving
from tf_ps.table.table import Table, handle_of, placed_of

logger = logging.getLogger("tf_ps")

_ASIDE, _OUT_OF_STEP = ".replay", "out of step"


class Publisher:
    def __init__(
        self,
        output: Store,
        done: Donefiles,
        settings: Publishing,
        schedule: Schedule,
        phases: Sequence[Phase],
    ) -> None:
        self._output, self._done, self._settings, self._schedule = output, done, settings, schedule
        self._phases = [phase for phase in phases if phase.publish]
        tables = {table.name: table for phase in self._phases for table in phase.tables}
        self._tables = dict(sorted(tables.items()))
        self._recorded = done.releases()

    def at_start(self, at: Pass) -> Entry | None:
        days = [entry.at.day for entry in self._recorded if entry.kind == "base"]
        is_due = self._settings.save_first_base and (not days or days[-1] < at.day)
        return self._release(at, "base" if is_due else None)

    def after_pass(self, at: Pass) -> Entry | None:
        is_due = self._settings.every and at.number % self._settings.every == 0
        return self._release(at, ("delta" if self._recorded else "base") if is_due else None)

    def after_day(self, at: Pass) -> Entry | None:
        return self._release(at, "base")

    def prune(self, checkpointed: Pass) -> None:
        """Never what a restart would come to again."""
        bases = [each for each in self._recorded if each.kind == "base" and each.at <= checkpointed]
        if (keep := self._settings.keep_bases) and len(bases) > keep:
            delete_oldest(self._output, [each for each in self._recorded if each < bases[-keep]])

    def _release(self, at: Pass, kind: str | None) -> Entry | None:
        """The new entry, if one was due and serving is not past this point."""
        if self._recorded and at <= self._recorded[-1].at:
            for entry in (each for each in self._recorded if each.at == at):
                self._repeat(entry)
            return None
        if kind is None or not self._phases:
            return None
        entry = Entry(at, kind)
        draft = Draft(self._output, entry, list(self._tables))
        for phase in self._phases:
            phase._add_network(draft)
        for name, table in self._tables.items():
            follows = kind == "delta" and _last_export(table) == save_id(self._recorded[-1], name)
            if kind == "delta" and not follows:
                logger.info("Serving is out of step with table '%s', and gets it whole.", name)
            self._export(table, "delta" if follows else "base", draft.table_folder(name), entry)
        draft.finish(phases=[phase.name for phase in self._phases])
        elapsed = self._schedule.span(at)[1] - datetime.combine(at.day, time())
        self._done.record(entry, int(elapsed.total_seconds()))
        self._recorded.append(entry)
        return entry

    def _export(self, table: Table, kind: str, folder: Folder, entry: Entry) -> None:
        selection = self._settings.rows.get(table.name, LiveRows())._selection(kind)
        chosen = save_id(entry, table.name)
        saving.publish(handle_of(table), folder, selection, chosen)

    def _repeat(self, entry: Entry) -> None:
        release = Artefact(self._output.within(entry.folder))
        for name, table in self._tables.items():
            if name not in release.tables or _last_export(table) == save_id(entry, name):
                continue
            recorded, aside = release.table_folder(name), self._output.table_folder(_ASIDE)
            manifest = recorded.manifest()
            if manifest.kind == "delta" and manifest.parent != _last_export(table):
                continue
            aside.delete()
            self._export(table, manifest.kind, aside, entry)
            if _digest(aside) != _digest(recorded):
                for method in ("BeginExport", "CommitExport"):
                    placed_of(table).each(method, pb.ExportRequest, id=_OUT_OF_STEP)
            aside.delete()
        logger.info("%s is published already.", entry.folder)


def delete_oldest(output: Store, entries: Sequence[Entry]) -> None:
    """In order, so that those that are left are always the last, and need no long search."""
    left = len(entries)
    try:
        while left and output.exists(f"{entries[left - 1].folder}/{MANIFEST}"):
            left -= 1
        for entry in entries[left:]:
            clear(output, entry)
            output.delete_if_empty(entry.at.day_name)
    except OSError as error:
        logger.warning("Cannot delete the old saves in %s for now: %s", output.root, error)


def _last_export(table: Table) -> str:
    return saving.common_id(info.last_export for info in placed_of(table).describe())


def _digest(folder: Folder) -> tuple[int, str | None] | None:
    """Of an export's rows and deletions, in whatever order and parts."""
    saved, total = SavedRows(folder), 0
    try:
        for block in saved.blocks():
            words = block.view(np.uint32).reshape(len(block), block.itemsize // 4)
            hashes = np.zeros(len(block), np.uint64)
            for column in words.T:
                hashes = (hashes ^ column) * np.uint64(0xBF58476D1CE4E5B9)
                hashes ^= hashes >> np.uint64(29)
            total += int(hashes.sum())
    except TableError:  # it is damaged, so serving needs the table whole
        return None
    deletions = saved.manifest.deletions
    return total % 2**64, deletions.sha256 if deletions else None
