"""Folders of logs that are split by time, and the marker that says one is complete."""

import os
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from tf_ps.data.io.files import Path, Paths
from tf_ps.storage.filesystem import resolve


def time_folders(
    root: Path, start: datetime, stop: datetime, *, minutes: int, template: str = "%Y%m%d/%H%M"
) -> list[str]:
    """The folder under `root` of every `minutes` minutes from `start` up to, but not at, `stop`.

    `template` is for `strftime`. A name that several times share is listed once.

    >>> time_folders("logs", datetime(2024, 5, 1, 23, 30), datetime(2024, 5, 2, 0, 30), minutes=30)
    ['logs/20240501/2330', 'logs/20240502/0000']
    """
    if minutes < 1:
        raise ValueError(f"`minutes` must be at least 1, but is {minutes}.")
    if stop < start:
        raise ValueError(f"`stop` ({stop}) is before `start` ({start}).")
    step = timedelta(minutes=minutes)
    times = (start + i * step for i in range(-((start - stop) // step)))
    return list(dict.fromkeys(os.path.join(root, each.strftime(template)) for each in times))


def wait_for_marker(
    folders: Paths,
    marker: str = "_SUCCESS",
    *,
    timeout: float | None = None,
    poll_seconds: float = 10.0,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Returns when each folder holds the file `marker`; raises TimeoutError after `timeout` s."""
    if not marker:
        raise ValueError("`marker` is empty. Name the file that marks a folder as complete.")
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    for folder in [folders] if isinstance(folders, str | os.PathLike) else folders:
        name = os.path.join(folder, marker)
        filesystem, path = resolve(name, storage_options)
        while not filesystem.get_file_info(path).is_file:
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError(
                    f"{name} did not appear within {timeout} s. Check the job that writes the "
                    "folder, and the marker's name."
                )
            time.sleep(min(poll_seconds, left))
