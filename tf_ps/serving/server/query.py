"""A request and its answer, whatever protocol they travel in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tf_ps.data.progress import quote

# Each row gets a copy of the context's keys, so a small request could ask for any memory.
MAX_CONTEXT_BYTES = 64 << 20


class Refusal(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message[:2000])
        self.status = status


@dataclass(frozen=True)
class Limits:
    request_bytes: int
    rows: int
    requests: int
    lenient: bool  # about which features a request has

    def check_rows(self, rows: int) -> None:
        if rows < 1:
            raise Refusal("The request has no rows.")
        if rows > self.rows:
            raise Refusal(
                f"The request has {rows:,} rows, but --max-rows is {self.rows:,}. Split it.",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )


class TensorInfo(NamedTuple):
    datatype: str  # as the Open Inference protocol spells it
    shape: Sequence[int]  # -1 is any size


@dataclass(frozen=True)
class Query:
    """Raw feature values, as JSON would give them.

    Attributes:
        columns: A value for each row.
        context: One value for all rows.
    """

    rows: int
    columns: Mapping[str, Sequence[Any]]
    context: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not self.context:
            return
        if both := self.columns.keys() & self.context.keys():
            raise Refusal(f"The feature {quote(min(both))} is both in the context and in the rows.")
        if len(repr(list(self.context.values()))) * self.rows > MAX_CONTEXT_BYTES:
            raise Refusal(
                f"The context, once for each of the {self.rows:,} rows, is larger than the limit "
                f"of {MAX_CONTEXT_BYTES >> 20} MiB. Send fewer rows at a time.",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )


class Answer(NamedTuple):
    release: str
    outputs: Mapping[str, NDArray[Any]]


def gather(queries: Sequence[Query], name: str) -> tuple[list[Any], list[int] | None]:
    """One feature's values in a batch, and for how many rows each stands, unless each for one.

    A list in a context is given once, so that it is converted once.
    """
    values: list[Any] = []
    shared = {}
    for query in queries:
        if name in query.columns:
            values += query.columns[name]
        elif type(value := query.context.get(name)) is list:
            shared[len(values)] = query.rows
            values.append(value)
        else:
            values += [value] * query.rows
    return values, [shared.get(i, 1) for i in range(len(values))] if shared else None
