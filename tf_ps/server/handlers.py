"""Turns requests into calls on the tables, each on the thread that suits it."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from tf_ps import _native
from tf_ps.errors import TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import meeting_pb2
from tf_ps.server.access import Denied, Right
from tf_ps.server.hosted import HostedTable
from tf_ps.server.journal.service import JournaledService
from tf_ps.server.meeting import MEETING, Meeting
from tf_ps.server.repeats import Repeats
from tf_ps.server.replicas import Replicas
from tf_ps.server.service import Service, parse_request
from tf_ps.server.sessions import Sessions

# Smaller requests finish sooner than a thread could take them over.
_INLINE_PULL_BYTES, _INLINE_PUSH_BYTES = 32 << 10, 256 << 10
_ALONE_AFTER = 16  # requests in a row
# After these, small tables' rows are free on the heap, which would keep them from the kernel.
_FREEING = {"Shrink", "Reset", "DropTable", "TakeRows", "EraseRows"}

T = TypeVar("T")


class Handlers:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._journaled = service if isinstance(service, JournaledService) else None
        self.journal = self._journaled.journal if self._journaled else None
        self.sessions, self._replicas, self.meeting = Sessions(), Replicas(), Meeting()
        self._repeats = Repeats()
        self._last_session = self._in_a_row = self._maintaining = 0
        self._has_freed = False
        # Apart, so that neither long saves nor a slow disk ever keep a pull waiting.
        self._steps = ThreadPoolExecutor(_native.thread_count(), "tf_ps_step")
        self._changes = ThreadPoolExecutor(8, "tf_ps_change")
        self._maintenance = ThreadPoolExecutor(32, "tf_ps_maintenance")

    async def recover(self) -> None:
        if not self.journal:
            return
        await self._on(self._maintenance, self.journal.recover)
        ledger = self.journal.ledger
        self.sessions.restore(ledger.sessions.values())
        self._repeats.answers.update(ledger.answers)
        for piece in ledger.pieces():
            with suppress(TableError):  # it is left over from a step that was given up
                await self._replicas.add(_native.ReceivedPush(piece), self._apply_sum)

    async def pull(self, message: bytes, right: Right = Right.WRITE) -> bytes:
        request = _native.ReceivedPull(message)
        table_id, name, server, session, after_push, settled = request.envelope
        hosted = self.service.hosted
        table = hosted.find(table_id, name, server)
        if after_push and right == Right.WRITE:
            await self.sessions.get(session, settled).wait_for(after_push)
        respond = partial(request.respond, table.native, hosted.identity.count)
        quick = self._is_alone(session) or len(message) <= _INLINE_PULL_BYTES
        if quick and not self._may_be_slow(table):
            return respond()
        return await self._on(self._steps, respond)

    async def push(self, message: bytes) -> bytes:
        request = _native.ReceivedPush(message)
        session, number, settled = request.envelope[3:]
        apply = self._apply if request.replica[3] <= 1 else self._add_part
        await self.sessions.get(session, settled).push(number, partial(apply, request, message))
        return b""

    def is_next(self, push: bytes) -> bool:
        session, number, settled = _native.ReceivedPush(push).envelope[3:]
        return self.sessions.get(session, settled).is_next(number)

    async def maintain(self, method: str, message: bytes, right: Right, call_id: str) -> bytes:
        def call() -> bytes:
            request = parse_request(method, message)
            if right != Right.WRITE and not self.service.only_reads(method, request):
                raise Denied(right, _ACTIONS.get(method, method))
            return self.service.call(method, request, call_id).SerializeToString()

        start = partial(self._on, self._maintenance, call)
        self._maintaining += 1
        try:
            return await self._repeats.once(call_id if right == Right.WRITE else "", start)
        finally:
            self._maintaining -= 1
            self._has_freed |= method in _FREEING

    async def meet(self, method: str, message: bytes) -> bytes:
        kind = getattr(meeting_pb2, MEETING.methods_by_name[method].input_type.name)
        return (await getattr(self.meeting, method)(kind.FromString(message))).SerializeToString()

    async def tidy(self) -> None:
        self.meeting.forget_idle()
        self.sessions.forget_idle()
        await self._on(self._steps, self.service.clean_up_after_dead_clients)
        if self._has_freed and not self._maintaining:
            self._has_freed = False
            await self._on(self._steps, _native.release_freed_memory)
        for table in list(self.service.hosted.tables.values()):
            if table.has_budget:
                await self._on(self._steps, table.report_evictions)

    def _apply(self, push: _native.ReceivedPush, message: bytes) -> Awaitable[None] | None:
        if self._journaled:
            record = partial(self._journaled.record_push, message, [self._record_of(push)])
            return self._on(self._changes, record)
        table = self.service.hosted.find(*push.envelope[:3])
        quick = self._is_alone(push.envelope[3]) or len(message) <= _INLINE_PUSH_BYTES
        if quick and not self._may_be_slow(table):
            self.service.apply(push)
            return None
        pool = self._changes if table.has_budget else self._steps
        return self._on(pool, partial(self.service.apply, push))

    async def _add_part(self, push: _native.ReceivedPush, message: bytes) -> None:
        await self._replicas.add(push, self._apply_sum)
        if self._journaled and push.replica[5]:  # acknowledged now, and applied with the last piece
            record = partial(self._journaled.record_piece, message, self._record_of(push))
            await self._on(self._changes, record)

    def _apply_sum(self, parts: list[_native.ReceivedPush]) -> Awaitable[None]:
        journaled = self._journaled
        sessions = [self._record_of(part) for part in parts if journaled and not part.replica[5]]

        def apply() -> None:
            table = self.service.hosted.find(*parts[0].envelope[:3])
            total = _native.sum_pushes(parts, table.native)
            if journaled:
                return journaled.record_push(total, sessions, group=parts[0].replica[0])
            self.service.apply(_native.ReceivedPush(total))

        return self._on(self._changes, apply)

    def _record_of(self, push: _native.ReceivedPush) -> jb.Session:
        session, number, settled = push.envelope[3:]
        return self.sessions.get(session, settled).record(session, number)

    def _may_be_slow(self, table: HostedTable) -> bool:
        """An eviction or another call could hold the request up, and the event loop with it."""
        return table.has_budget or self._maintaining > 0

    def _is_alone(self, session: int) -> bool:
        """A lone client waits for each answer anyway, so a thread would only add its wake-up."""
        self._in_a_row = self._in_a_row + 1 if session == self._last_session else 0
        self._last_session = session
        return self._in_a_row > _ALONE_AFTER

    @staticmethod
    def _on(pool: ThreadPoolExecutor, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(pool, work)


# In a user's words, where the call's name would puzzle.
_ACTIONS = {
    "CanReach": "saving or loading",
    "OpenTable": "making a table",
    "Claim": "the first connection to fresh servers",
    "Reset": "clearing or loading",
}
