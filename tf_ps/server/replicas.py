"""Holds the replicas' parts of a synchronous step until all are here, to apply them as one."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.server.meeting import MAX_MEMBERS

# Then the part is sent back, with the names of the missing ranks, and its client tries again.
HOLD_SECONDS = 3.0
_MAX_OPEN_STEPS = 1024

Apply = Callable[[list[_native.ReceivedPush]], Awaitable[None]]


@dataclass
class _Step:
    number: int
    size: int
    pieces: dict[int, list[_native.ReceivedPush]] = field(default_factory=dict)  # by rank
    whole: set[int] = field(default_factory=set)
    applied: asyncio.Future[Exception | None] = field(default_factory=asyncio.Future)


class Replicas:
    def __init__(self) -> None:
        self._steps: dict[tuple[int, int], _Step] = {}  # by table and group

    async def add(self, push: _native.ReceivedPush, apply: Apply) -> None:
        """A rank's last piece returns once the step is applied. `apply` gets them in rank order."""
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
        step.whole.add(rank)
        if len(step.whole) == size:
            del self._steps[table_id, group]
            await self._apply(step, apply)
        await asyncio.wait([step.applied], timeout=HOLD_SECONDS)
        if len(step.whole) < size:
            missing = sorted(set(range(size)) - step.whole)
            step.whole.remove(rank)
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
        try:
            await apply([piece for rank in range(step.size) for piece in step.pieces[rank]])
        except Exception as error:
            step.applied.set_result(error)
        else:
            step.applied.set_result(None)
