"""Keeps a job's saves out of the folders that it reads logs from."""

import os
from datetime import datetime, time, timedelta
from pathlib import PurePosixPath

from tf_ps.releases.donefiles import FILES, Entry
from tf_ps.releases.schedule import Pass, Schedule
from tf_ps.storage.filesystem import is_url, resolve

_SAME_SCHEME = {"s3a": "s3", "gcs": "gs"}


def check_apart(output: str, root: str, template: str, schedule: Schedule) -> None:
    """An output may share the logs' root, if no save would lie in a folder of logs or around it."""
    days, top, logs_top = (
        [schedule.start + timedelta(n) for n in (0, 1)],
        _real(output),
        _real(root),
    )
    saves = {
        top / Entry(Pass(day, number), kind).folder
        for day in days
        for number in range(schedule.passes_per_day + 1)
        for kind in FILES
    }
    around = {parent for save in saves for parent in save.parents}
    for day in days:
        first = datetime.combine(day, time(schedule.hours[0]))
        minutes = 60 * (schedule.hours[1] + 1 - schedule.hours[0])
        for minute in range(0, minutes, schedule.split_minutes):
            name = (first + timedelta(minutes=minute)).strftime(template)
            logs = logs_top / name
            if logs in around or not saves.isdisjoint([logs, *logs.parents]):
                raise ValueError(
                    f"The output {output} would put saves among the logs in "
                    f"{os.path.join(root, name)}. Give the job an output folder of its own."
                )


def _real(path: str) -> PurePosixPath:
    scheme, _, rest = path.partition("://")
    if is_url(path) and (scheme := scheme.lower()) != "file":
        return PurePosixPath(f"{_SAME_SCHEME.get(scheme, scheme)}:/{rest}")
    return PurePosixPath(os.path.realpath(resolve(path)[1]))
