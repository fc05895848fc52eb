"""What a row is worth, and how long it is kept."""

from dataclasses import dataclass

from tf_ps.config.checks import integer, number, store


@dataclass(frozen=True, kw_only=True)
class Score:
    """How a row's shows and clicks make the score that admission and retention go by.

    Args:
        nonclick: What each show without a click adds.
        click: What each click adds.

    Raises:
        ValueError: A factor is negative.

    Examples:
        >>> only_clicks = tf_ps.Score(nonclick=0)
        >>> table = tf_ps.Table("ads", 1, score=only_clicks, retention=tf_ps.Retention(min_score=1))
        >>> table.push([7], [[0]], show=1000)
        >>> table.shrink()
        1
    """

    nonclick: float = 0.1
    click: float = 1.0

    def __post_init__(self) -> None:
        store(self, **{name: number(name, value, 0) for name, value in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class Retention:
    """Which rows a table evicts. The defaults keep every row.

    Args:
        decay: Each `shrink` multiplies show and click by this.
        min_score: `shrink` then evicts rows that score less.
        max_unseen_days: `shrink` also evicts rows that have had more shrinks than this since their
            last push.
        max_bytes: A budget for the rows themselves, over all servers. A server whose share is
            exceeded evicts its lowest scores at once, until a tenth of the share is free.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> table = tf_ps.Table("ads", dim=1, retention=tf_ps.Retention(min_score=0.5))
        >>> table.push([7, 8], [[0], [0]], click=[1, 0])
        >>> table.shrink(), table.rows()["key"].to_pylist()
        (1, [7])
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
