"""Days and passes, and how long to wait for one."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import date, datetime, time, timedelta, timezone
from typing import Any, NamedTuple

from tf_ps.config.checks import integer, number, store

DEFAULT_SOURCE = "data"
_POLICIES = ("fail", "skip", "partial")


class Pass(NamedTuple):
    """One of a day's passes, or as a point in the job, the end of that pass.

    Attributes:
        day: The date.
        number: From 1. As a point, 0 is the day's start.

    Examples:
        >>> at = tf_ps.online.Pass(datetime.date(2024, 5, 1), 6)
        >>> at.next_day().day_name, at.next_day().number
        ('20240502', 0)
    """

    day: date
    number: int

    @property
    def day_name(self) -> str:
        """The day as YYYYMMDD."""
        return f"{self.day:%Y%m%d}"

    @property
    def midnight(self) -> int:
        """The day's start as Unix time, wherever the job runs."""
        return int(datetime.combine(self.day, time(), timezone.utc).timestamp())

    def next_day(self) -> "Pass":
        """Steps to the following day.

        Returns:
            The point at its start.
        """
        return Pass(self.day + timedelta(1), 0)

    def __str__(self) -> str:
        return f"{self.day_name} pass {self.number}" if self.number else f"{self.day_name} start"


def as_day(name: str, value: object) -> date:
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
        start: The first day, as a date or YYYYMMDD.
        end: The last day. Without it, the job goes on for ever.
        split_minutes: The time that one folder of logs covers.
        splits_per_pass: How many folders make a pass. The day's last pass takes what is left over.
        hours: The first and the last hour of each day that have data.

    Raises:
        ValueError: `end` is before `start`, or `split_minutes` does not divide the day.

    Examples:
        >>> tf_ps.online.Schedule(20240501, split_minutes=5, splits_per_pass=12).passes_per_day
        24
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
        """How many passes a day has."""
        return -(-self._minutes // (self.split_minutes * self.splits_per_pass))

    def span(self, at: Pass) -> tuple[datetime, datetime]:
        """Finds the time that a pass's data covers.

        Args:
            at: The pass.

        Returns:
            Its start and its end.
        """
        first = datetime.combine(at.day, time(self.hours[0]))
        length = self.split_minutes * self.splits_per_pass
        start, stop = (min(n * length, self._minutes) for n in (at.number - 1, at.number))
        return first + timedelta(minutes=start), first + timedelta(minutes=stop)

    def after(self, point: Pass) -> Iterator[Pass]:
        """Lists the passes that are still to come.

        Args:
            point: Where the job is.

        Returns:
            An iterator over them, which is endless if the schedule is.
        """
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
        poll_seconds: The time between two looks.

    Raises:
        ValueError: `then` is unknown, or is not "fail" and has no `timeout`.

    Examples:
        >>> tf_ps.online.Late(timeout=3600, then="skip").then
        'skip'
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
