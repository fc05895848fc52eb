"""What a row is worth, and how long it is kept."""

from dataclasses import dataclass

from tf_ps.config.checks import integer, number, store


@dataclass(frozen=True, kw_only=True)
class Score:
    """A row's score is `nonclick * (show - click) + click * click`, by these two factors."""

    nonclick: float = 0.1
    click: float = 1.0

    def __post_init__(self) -> None:
        store(self, **{name: number(name, value, 0) for name, value in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class Retention:
    """Which rows go. The defaults keep every row.

    Args:
        decay: Each `shrink` multiplies show and click by this.
        min_score: `shrink` then evicts rows that score less.
        max_unseen_days: And rows that have had more shrinks than this since their last push.
        max_bytes: For the rows themselves, over all servers. A server whose share is exceeded
            evicts its lowest scores at once, until a tenth of the share is free.
    """

    decay: float = 1.0
    min_score: float | None = None
    max_unseen_days: int | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        store(self, decay=number("decay", self.decay, 0, 1))
        if self.min_score is not None:
            store(self, min_score=number("min_score", self.min_score))
        if self.max_unseen_days is not None:
            days = integer("max_unseen_days", self.max_unseen_days, 0, 65534)
            store(self, max_unseen_days=days)
        if self.max_bytes is not None:
            store(self, max_bytes=int(number("max_bytes", self.max_bytes, 1, 2.0**63)))
