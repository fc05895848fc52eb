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
    """Lists the folders of logs that cover a span of time.

    Args:
        root: The folder or URL that holds them.
        start: The first time.
        stop: The end of the span, which is itself left out.
        minutes: The time that one folder covers.
        template: A folder's path under `root`, for `strftime`.

    Returns:
        The paths, in order. A name that several times share is listed once.

    Raises:
        ValueError: `minutes` is below 1, or `stop` is before `start`.

    Examples:
        >>> from datetime import datetime
        >>> start, stop = datetime(2024, 5, 1, 23, 30), datetime(2024, 5, 2, 0, 30)
        >>> tf_ps.data.time_folders("logs", start, stop, minutes=30)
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
    """Waits until each folder holds the file that marks it as complete.

    Args:
        folders: Paths or URLs.
        marker: That file's name.
        timeout: In seconds. By default it waits for ever.
        poll_seconds: The time between two looks.
        storage_options: Arguments for pyarrow's file system, when a path is an object store's URL.

    Raises:
        TimeoutError: A marker has not appeared in time.
        ValueError: `marker` is empty.

    Examples:
        >>> pathlib.Path("logs").mkdir()
        >>> pathlib.Path("logs/_SUCCESS").touch()
        >>> tf_ps.data.wait_for_marker(["logs"], timeout=60)
    """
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
