"""Holds the replicas' parts of a synchronous step until all are here, to apply them as one."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.server.coordinator import MAX_MEMBERS

# Then the part is sent back, with the names of the missing ranks, and its client tries again.
HOLD_SECONDS = 3.0
_MAX_OPEN_STEPS = 1024

Parts = list[_native.ReceivedPush]  # of one step of one table, in rank order
Apply = Callable[[list[Parts]], Awaitable[None]]


@dataclass
class _Step:
    number: int
    size: int
    pieces: dict[int, list[_native.ReceivedPush]] = field(default_factory=dict)  # by rank
    # The ranks whose last piece is here, each with the pushes that follow it in its bundle.
    whole: dict[int, Sequence[_native.ReceivedPush]] = field(default_factory=dict)
    applied: asyncio.Future[Exception | None] = field(default_factory=asyncio.Future)


class Replicas:
    def __init__(self) -> None:
        self._steps: dict[tuple[int, int], _Step] = {}  # by table and group

    async def add(
        self, push: _native.ReceivedPush, apply: Apply, later: Sequence[_native.ReceivedPush] = ()
    ) -> None:
        """A rank's last piece returns once the step is applied.

        `apply` gets this step, and then those for which all ranks have their parts next in `later`.
        So the tables of a bundle cost one wait together.
        """
        table_id, name = push.envelope[:2]
        group, number, rank, size, piece, more = push.replica
        if not (group and rank < size <= MAX_MEMBERS):
            raise ValueError(
                f"The parts of replicas need a group, and a rank below a size of at most "
                f"{MAX_MEMBERS}."
            )
        step = self._open((table_id, group), number, size, name)
        mine = step.pieces.setdefault(rank, [])
        if piece == 0 and rank not in step.whole:
            mine.clear()
        if piece != len(mine) or rank in step.whole:
            raise TableError(
                f"Worker {rank}'s part of step {number} of '{name}' came twice, or without its "
                "beginning. Nothing of the step was applied."
            )
        mine.append(push)
        if more:
            return
        step.whole[rank] = later
        if len(step.whole) == size:
            del self._steps[table_id, group]
            await self._apply(step, apply)
        await asyncio.wait([step.applied], timeout=HOLD_SECONDS)
        if len(step.whole) < size:
            missing = sorted(set(range(size)) - set(step.whole))
            del step.whole[rank]
            mine.pop()
            if not any(step.pieces.values()) and self._steps.get((table_id, group)) is step:
                del self._steps[table_id, group]
            raise ServerUnavailableError(
                f"Step {number} of table '{name}' lacks the part of worker "
                f"{', '.join(map(str, missing))}"
            )
        if error := await step.applied:
            raise error

    def _open(self, key: tuple[int, int], number: int, size: int, name: str) -> _Step:
        step = self._steps.get(key)
        # If no one is waiting for it, what is left of another step was given up.
        if step is None or (not step.whole and (step.number, step.size) != (number, size)):
            if step is None and len(self._steps) >= _MAX_OPEN_STEPS:
                del self._steps[next(iter(self._steps))]
            step = self._steps[key] = _Step(number, size)
        if (step.number, step.size) != (number, size):
            raise TableError(
                f"The workers disagree about table '{name}': this is step {number} of {size} "
                f"workers, and others are at step {step.number} of {step.size}."
            )
        return step

    @staticmethod
    async def _apply(step: _Step, apply: Apply) -> None:
        ranks = range(step.size)
        steps = [[piece for rank in ranks for piece in step.pieces[rank]]]
        for parts in zip(*(step.whole[rank] for rank in ranks), strict=False):
            if not _are_one_step(parts, steps[0][0].replica[0]):
                break
            steps.append(list(parts))
        try:
            await apply(steps)
        except Exception as error:
            step.applied.set_result(error)
        else:
            step.applied.set_result(None)


def _are_one_step(parts: Sequence[_native.ReceivedPush], group: int) -> bool:
    """Whether these are the group's parts of one table's step, each in a single piece."""
    table_id, number = parts[0].envelope[0], parts[0].replica[1]
    return all(
        part.envelope[0] == table_id and part.replica == (group, number, rank, len(parts), 0, False)
        for rank, part in enumerate(parts)
    )
