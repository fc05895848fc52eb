"""When a job publishes, and what."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tf_ps.config.checks import integer, number
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.table import saving


@dataclass(frozen=True, kw_only=True)
class LiveRows:
    """Which of a table's rows serving gets, as in `Table.save_delta`.

    Args:
        min_score: Rows that score less are left out.
        max_unseen_days: Rows that have gone unseen for longer are left out.
        min_delta_score: A row that serving has is sent again once it has gained this score.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> live = tf_ps.online.LiveRows(min_score=1.5, max_unseen_days=16)
        >>> tf_ps.online.Publishing(rows={"features": live}).rows["features"].min_score
        1.5
    """

    min_score: float = 0
    max_unseen_days: int | None = None
    min_delta_score: float = 0

    def __post_init__(self) -> None:
        self._selection("delta")

    def _selection(self, kind: str) -> pb.Selection:
        gain = number("min_delta_score", self.min_delta_score)
        live = self.min_score, self.max_unseen_days
        return saving.live_rows(*live, kind=kind.upper(), min_delta_score=gain)


@dataclass(frozen=True, kw_only=True)
class Publishing:
    """When an online job writes bases and deltas for serving, and with which rows.

    Args:
        every: The passes between two deltas. None: only the daily base.
        save_first_base: Publishes a base before the first pass. Otherwise the first delta is one.
        keep_bases: Deletes older bases and their deltas. None keeps all.
        rows: By the table's name. By default serving gets every row that has weights.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> tf_ps.online.Publishing(every=3, keep_bases=7).every
        3
    """

    every: int | None = 6
    save_first_base: bool = False
    keep_bases: int | None = None
    rows: Mapping[str, LiveRows] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("every", "keep_bases"):
            if (value := getattr(self, name)) is not None:
                integer(name, value, 1, 2**31)
