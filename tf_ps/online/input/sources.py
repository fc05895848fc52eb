"""Where a pass's files are, and what to do when they are not there."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from pyarrow import fs

from tf_ps.data.io.files import list_files
from tf_ps.data.io.time_splits import time_folders
from tf_ps.data.layout import Layout
from tf_ps.releases.schedule import Late, Pass, Schedule
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import resolve

logger = logging.getLogger("tf_ps")

READ_OPTIONS = ("text", "negative_rate", "pipe_command", "files_at_once", "skip_bad_lines")


@dataclass(frozen=True)
class Folders:
    root: Any
    _: KW_ONLY
    template: str = "%Y%m%d/%H%M"
    marker: str | None = "_SUCCESS"
    storage_options: StorageOptions = None

    def of(self, schedule: Schedule, at: Pass) -> list[str]:
        minutes, root = schedule.split_minutes, os.fspath(self.root)
        return time_folders(root, *schedule.span(at), minutes=minutes, template=self.template)

    def _overlooked(self, schedule: Schedule, at: Pass) -> str | None:
        """A folder within the pass's first split, which shows that the logs are split finer."""
        start, length = schedule.span(at)[0], schedule.split_minutes

        def name_at(minutes: int) -> str:
            return (start + timedelta(minutes=minutes)).strftime(self.template)

        within = {name_at(n) for n in range(1, length) if length % n == 0}
        names = sorted(within - {name_at(0), name_at(length)})
        filesystem, root = resolve(self.root, self.storage_options)
        found = filesystem.get_file_info([f"{root}/{name}" for name in names])
        for name, info in zip(names, found, strict=True):
            if info.type == fs.FileType.Directory:
                return os.path.join(self.root, name)
        return None

    def files_in(self, folder: str) -> list[str] | None:
        """None while the folder is not complete."""
        if self.marker:
            filesystem, path = resolve(f"{folder}/{self.marker}", self.storage_options)
            if not filesystem.get_file_info(path).is_file:
                return None
        try:
            names = [source.name for source in list_files(folder, self.storage_options)]
        except FileNotFoundError:
            return [] if self.marker else None
        return [name for name in names if name.rpartition("/")[2] != self.marker]


@dataclass(frozen=True)
class Source(Folders):
    """Click logs in folders that are named by time.

    Args:
        template: A folder's path under `root`, for `strftime`.
        marker: The file that says a folder is complete. With None, any data file does.
        options: For `data.read`: text, negative_rate, pipe_command, files_at_once, skip_bad_lines.
        root: The folder or URL that holds them.
        layout: How to read them, from `tf_ps.data.detect`.
        storage_options: Arguments for pyarrow's file system, when `root` is an object store's URL.

    Raises:
        TypeError: `layout` is not a Layout.
        ValueError: An option is unknown.

    Examples:
        >>> layout = tf_ps.data.detect("logs/20240501")
        >>> tf_ps.online.Source("logs", layout, template="%Y%m%d").marker
        '_SUCCESS'
    """

    layout: Layout
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict)
    # Stands for a job file's arguments to `detect`. While they stay, so does the stored layout.
    _detected_with: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.layout, Layout):
            raise TypeError(f"`layout` must come from tf_ps.data.detect, but is {self.layout!r}.")
        if unknown := sorted(set(self.options) - set(READ_OPTIONS)):
            raise ValueError(f"`options` has {unknown[0]!r}, but takes only {READ_OPTIONS}.")


class Arrival(NamedTuple):
    files: dict[str, list[str]]  # by source
    missing: list[str]  # folders


class Awaited:
    """One pass's data, from the first look until it has landed or is given up."""

    def __init__(self, sources: Mapping[str, Folders], schedule: Schedule, late: Late, at: Pass):
        self._sources, self._late, self._at = sources, late, at
        self._found: dict[tuple[str, str], list[str] | None] = {
            (name, folder): None
            for name, source in sources.items()
            for folder in source.of(schedule, at)
        }
        until_due = max(0.0, (schedule.span(at)[1] - datetime.now()).total_seconds())
        self._due, self._said = time.monotonic() + until_due, False

    def look(self) -> Arrival | None:
        for (name, folder), files in self._found.items():
            if files is None:
                self._found[name, folder] = self._sources[name].files_in(folder)
        missing = [key for key, files in self._found.items() if files is None]
        if missing and not self._give_up(*missing[0]):
            return None
        arrival = Arrival({name: [] for name in self._sources}, [folder for _, folder in missing])
        if not missing or self._late.then == "partial":
            for (name, _), files in self._found.items():
                arrival.files[name] += files or []
        return arrival

    def _give_up(self, name: str, folder: str) -> bool:
        marker, late = self._sources[name].marker, self._late
        awaited = f"{folder}/{marker}" if marker else f"data in {folder}"
        if late.timeout is None or time.monotonic() < self._due + late.timeout:
            if not self._said:
                logger.info("%s waits for %s.", self._at, awaited)
            self._said = True
            return False
        news = f"{self._at}: {awaited} did not appear within {late.timeout:g} s."
        if late.then == "fail":
            raise TimeoutError(
                f"{news} Check the job that writes it, or set `late.then` to skip or partial."
            )
        doing = "Skipping the pass." if late.then == "skip" else "Training on what is there."
        logger.warning("%s %s", news, doing)
        return True
