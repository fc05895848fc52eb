"""Days and passes, and how long to wait for one."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import date, datetime, time, timedelta, timezone
from typing import Any, NamedTuple

from tf_ps.config.checks import integer, number, store

DEFAULT_SOURCE = "data"
_POLICIES = ("fail", "skip", "partial")


class Pass(NamedTuple):
    """A pass of a day, from 1. As a point in the job, that pass's end; 0 is the day's start."""

    day: date
    number: int

    @property
    def day_name(self) -> str:
        return f"{self.day:%Y%m%d}"

    @property
    def midnight(self) -> int:
        """The day's start as Unix time, wherever the job runs."""
        return int(datetime.combine(self.day, time(), timezone.utc).timestamp())

    def next_day(self) -> "Pass":
        return Pass(self.day + timedelta(1), 0)

    def __str__(self) -> str:
        return f"{self.day_name} pass {self.number}" if self.number else f"{self.day_name} start"


def as_day(name: str, value: Any) -> date:
    if isinstance(value, date) and not isinstance(value, datetime):
        return value
    digits = str(value).replace("-", "")
    try:
        if len(digits) == 8:
            return datetime.strptime(digits, "%Y%m%d").date()
    except ValueError:
        pass
    raise ValueError(f"`{name}` must be a day such as 20240501 or 2024-05-01, but is {value!r}.")


@dataclass(frozen=True)
class Schedule:
    """When data lands, and how much of it makes a pass.

    Args:
        start, end: The first and the last day, as dates or YYYYMMDD. No `end` goes on for ever.
        split_minutes: The time that one folder of logs covers.
        splits_per_pass: The day's last pass takes what is left over.
        hours: The first and the last hour of each day that have data.
    """

    start: Any
    end: Any = None
    _: KW_ONLY
    split_minutes: int = 5
    splits_per_pass: int = 1
    hours: tuple[int, int] = (0, 23)

    def __post_init__(self) -> None:
        store(self, start=as_day("start", self.start))
        store(self, end=None if self.end is None else as_day("end", self.end))
        if self.end is not None and self.end < self.start:
            raise ValueError(f"`end` ({self.end}) is before `start` ({self.start}).")
        if len(self.hours) != 2:
            raise ValueError(f"`hours` must be the first and the last, but is {self.hours!r}.")
        first = integer("hours[0]", self.hours[0], 0, 23)
        store(self, hours=(first, integer("hours[1]", self.hours[1], first, 23)))
        integer("splits_per_pass", self.splits_per_pass, 1, 1440)
        if self._minutes % integer("split_minutes", self.split_minutes, 1, 1440):
            raise ValueError(
                f"`split_minutes` is {self.split_minutes}, which does not divide the day's "
                f"{self._minutes} minutes. Give the time that one folder covers."
            )

    @property
    def _minutes(self) -> int:
        return 60 * (self.hours[1] + 1 - self.hours[0])

    @property
    def passes_per_day(self) -> int:
        return -(-self._minutes // (self.split_minutes * self.splits_per_pass))

    def span(self, at: Pass) -> tuple[datetime, datetime]:
        """The time that a pass's data covers."""
        first = datetime.combine(at.day, time(self.hours[0]))
        length = self.split_minutes * self.splits_per_pass
        start, stop = (min(n * length, self._minutes) for n in (at.number - 1, at.number))
        return first + timedelta(minutes=start), first + timedelta(minutes=stop)

    def after(self, point: Pass) -> Iterator[Pass]:
        day, done = max(point, Pass(self.start, 0))
        while self.end is None or day <= self.end:
            yield from (Pass(day, n) for n in range(done + 1, self.passes_per_day + 1))
            day, done = day + timedelta(1), 0


@dataclass(frozen=True, kw_only=True)
class Late:
    """What to do about data that has not landed.

    Args:
        timeout: The seconds to wait, from the end of the time that the pass covers (by this
            machine's clock and zone) or from the first look, whichever is later. None: for ever.
        then: "fail"; "skip" the pass; or "partial": train on the folders that are complete.
    """

    timeout: float | None = None
    then: str = "fail"
    poll_seconds: float = 10.0

    def __post_init__(self) -> None:
        if self.timeout is not None:
            store(self, timeout=number("timeout", self.timeout, 0))
        store(self, poll_seconds=number("poll_seconds", self.poll_seconds, 0, open_="("))
        if self.then not in _POLICIES:
            raise ValueError(f"`then` must be one of {_POLICIES}, but is {self.then!r}.")
        if self.then != "fail" and self.timeout is None:
            raise ValueError(f"`then` is {self.then!r}, so give the seconds to wait as `timeout`.")


def check_template(schedule: Schedule, template: str) -> None:
    """A folder that two passes share would be trained twice."""
    owners: dict[str, Pass] = {}
    for day in (schedule.start, schedule.start + timedelta(1)):
        for at in (Pass(day, n + 1) for n in range(schedule.passes_per_day)):
            moment, stop = schedule.span(at)
            while moment < stop:
                if owners.setdefault(folder := moment.strftime(template), at) != at:
                    raise ValueError(
                        f"{owners[folder]} and {at} would both read the folder {folder}. Make "
                        f"the template ({template}) finer, or the passes longer."
                    )
                moment += timedelta(minutes=schedule.split_minutes)


def numbering_of(schedule: Schedule) -> list[int]:
    """What decides which data a pass's number stands for."""
    return [schedule.split_minutes * schedule.splits_per_pass, *schedule.hours]
