"""Turns requests into calls on the tables, each on the thread that suits it."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from itertools import pairwise, takewhile
from typing import TypeVar

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import meeting_pb2
from tf_ps.rpc.credentials import Denied, Right
from tf_ps.rpc.protocol import COORDINATOR
from tf_ps.rpc.status import details_of, log_if_unexpected, status_of
from tf_ps.server.calls.repeats import Repeats
from tf_ps.server.calls.replicas import Parts, Replicas
from tf_ps.server.calls.sessions import Session, Sessions
from tf_ps.server.coordinator import Coordinator
from tf_ps.server.service import Service, parse_request
from tf_ps.server.wal.service import JournaledService

# Smaller requests finish sooner than a thread could take them over.
_INLINE_PULL_BYTES, _INLINE_PUSH_BYTES = 32 << 10, 256 << 10
_ALONE_AFTER = 16  # requests in a row
# After these, small tables' rows are free on the heap, which would keep them from the kernel.
_FREEING = {"Shrink", "Reset", "DropTable", "TakeRows", "EraseRows"}

T = TypeVar("T")
# What to apply, the pushes that this settles, and the replicas' group if it is their sum.
_Update = tuple[_native.ReceivedPush, list[tuple[Session, _native.ReceivedPush]], int]


class Handlers:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._journaled = service if isinstance(service, JournaledService) else None
        self.journal = self._journaled.journal if self._journaled else None
        self.sessions, self._replicas, self.coordinator = Sessions(), Replicas(), Coordinator()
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
        session_state = self.journal.session_state
        self.sessions.restore(session_state.sessions.values())
        self._repeats.answers.update(session_state.answers)
        for piece in session_state.pieces():
            with suppress(TableError):  # it is left over from a step that was given up
                await self._replicas.add(_native.ReceivedPush(piece), self._apply_sums)

    async def pull(self, message: bytes, right: Right = Right.WRITE) -> bytes:
        request = _native.ReceivedPull(message)
        table_id, name, server, session, after_push, settled = request.envelope
        hosted = self.service.hosted
        table = hosted.find(table_id, name, server)
        if after_push and right == Right.WRITE:
            await self.sessions.get(session, settled).wait_for(after_push)
        respond = partial(request.respond, table.native, hosted.identity.count)
        if self._is_quick(session, len(message) <= _INLINE_PULL_BYTES, table.has_budget):
            return respond()
        return await self._on(self._steps, respond)

    async def push(self, message: bytes) -> bytes:
        request = _native.ReceivedPush(message)
        session_id, number, settled = request.envelope[3:]
        session = self.sessions.get(session_id, settled)
        await session.push(number, partial(self._apply, session, [request]))
        return b""

    async def bundle(self, message: bytes, right: Right) -> tuple[bytes, list[int], list[int]]:
        """Returns the response, and the status codes of the pushes and of the pulls."""
        pushes, pulls = _native.read_bundle(message)
        if right != Right.WRITE and not pulls:
            raise Denied(right, "Push")
        errors = await self._push_all(pushes, right) if pushes else []
        lsn = self.journal.lsn if self.journal and pushes else ""
        items: list[tuple[int, str] | tuple[_native.ReceivedPull, _native.Table]]
        items = [_outcome(error) for error in errors]
        # A pull must not wait for a push that is about to be sent back.
        postponed = (
            errors[-1] if errors and isinstance(errors[-1], ServerUnavailableError) else None
        )
        hosted, slow, session_id = self.service.hosted, False, 0
        for pull in pulls:
            table_id, name, server, session_id, after_push, settled = pull.envelope
            try:
                table = hosted.find(table_id, name, server)
            except TableError as error:
                items.append(_outcome(error))
                continue
            if after_push and right == Right.WRITE:
                session = self.sessions.get(session_id, settled)
                if postponed and not session.is_past(after_push):
                    items.append(_outcome(postponed))
                    continue
                await session.wait_for(after_push)
            items.append((pull, table.native))
            slow |= table.has_budget
        respond = partial(_native.respond_to_bundle, items, hosted.identity.count, lsn)
        size = sum(len(pull.message) for pull in pulls)
        if not pulls or self._is_quick(session_id, size <= _INLINE_PULL_BYTES, slow):
            response, codes = respond()
        else:
            response, codes = await self._on(self._steps, respond)
        return response, codes[: len(pushes)], codes[len(pushes) :]

    def is_next(self, method: str, message: bytes) -> bool:
        """Whether the request begins with the push that its session is waiting for."""
        if method not in ("Push", "Bundle"):
            return False
        pushes = (
            _native.read_bundle(message)[0]
            if method == "Bundle"
            else [_native.ReceivedPush(message)]
        )
        if not pushes:
            return False
        session, number, settled = pushes[0].envelope[3:]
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
        kind = getattr(meeting_pb2, COORDINATOR.methods_by_name[method].input_type.name)
        return (
            await getattr(self.coordinator, method)(kind.FromString(message))
        ).SerializeToString()

    async def tidy(self) -> None:
        self.coordinator.forget_idle()
        self.sessions.forget_idle()
        await self._on(self._steps, self.service.clean_up_after_dead_clients)
        if self._has_freed and not self._maintaining:
            self._has_freed = False
            await self._on(self._steps, _native.release_freed_memory)
        for table in list(self.service.hosted.tables.values()):
            if table.has_budget:
                await self._on(self._steps, table.report_evictions)

    async def _push_all(
        self, pushes: list[_native.ReceivedPush], right: Right
    ) -> list[BaseException | None]:
        if right != Right.WRITE:
            return [Denied(right, "Push")] * len(pushes)
        session_id, _, settled = pushes[0].envelope[3:]
        numbers = [push.envelope[4] for push in pushes if push.envelope[3] == session_id]
        if len(numbers) < len(pushes) or any(a >= b for a, b in pairwise([0, *numbers])):
            raise ValueError(
                "The pushes of a bundle must be of one session, with rising numbers from 1 on."
            )
        session = self.sessions.get(session_id, settled)
        errors: list[BaseException | None] = []
        while (first := len(errors)) < len(pushes):
            end, postponed = first + 1, None
            while end < len(pushes) and numbers[end] == numbers[end - 1] + 1:
                end += 1
            try:
                await session.push(numbers[first], partial(self._apply, session, pushes[first:end]))
            except ServerUnavailableError as error:
                postponed = copy.copy(error)  # the traceback holds on to the request's megabytes
            except Exception as error:  # the session remembers it
                log_if_unexpected(error, "Push")
            errors += map(session.refusal_of, takewhile(session.is_past, numbers[first:]))
            if postponed:
                errors += [postponed] * (len(pushes) - len(errors))
        return errors

    def _apply(
        self, session: Session, pushes: list[_native.ReceivedPush]
    ) -> Awaitable[None] | None:
        """Applies the first push, and as many more as can go with it, up to one that fails."""
        run, size, may_evict = [], 0, False
        for push in pushes:
            if push.replica[3] > 1:
                break
            run.append(push)
            size += len(push.message)
            table_id, _, _, session_id, _, _ = push.envelope
            if (table := self.service.hosted.tables.get(table_id)) and table.has_budget:
                may_evict = True
        if not run:
            return self._add_part(session, pushes[0], pushes[1:])
        if self._journaled:
            updates = [(push, [(session, push)], 0) for push in run]
            return self._on(self._changes, partial(self._commit, updates))

        def apply() -> None:
            for push in run:
                self.service.apply(push)
                session.note_applied(push.envelope[4])

        if self._is_quick(session_id, size <= _INLINE_PUSH_BYTES, may_evict):
            apply()
            return None
        return self._on(self._changes if may_evict else self._steps, apply)

    async def _add_part(
        self, session: Session, push: _native.ReceivedPush, later: list[_native.ReceivedPush]
    ) -> None:
        await self._replicas.add(push, self._apply_sums, later)
        if self._journaled and push.replica[5]:  # acknowledged now, and applied with the last piece
            record = session.record(*push.envelope[3:5])
            await self._on(
                self._changes, partial(self._journaled.record_piece, bytes(push.message), record)
            )

    def _apply_sums(self, steps: list[Parts]) -> Awaitable[None]:
        last_pieces = [
            [
                (self.sessions.get(part.envelope[3], 0), part)
                for part in parts
                if not part.replica[5]
            ]
            for parts in steps
        ]

        def sums() -> Iterator[_Update]:
            for parts, settles in zip(steps, last_pieces, strict=True):
                table = self.service.hosted.find(*parts[0].envelope[:3])
                total = _native.ReceivedPush(_native.sum_pushes(parts, table.native))
                yield total, settles, parts[0].replica[0]

        return self._on(self._changes, partial(self._commit, sums()))

    def _commit(self, updates: Iterable[_Update]) -> None:
        """Applies them in order, with one flush of the journal."""
        with self.journal.committing() if self.journal else nullcontext():
            for update, settles, group in updates:
                if self._journaled:
                    records = [session.record(*push.envelope[3:5]) for session, push in settles]
                    self._journaled.append_push(update, records, group)
                else:
                    self.service.apply(update)
                for session, push in settles:
                    session.note_applied(push.envelope[4])

    def _is_quick(self, session: int, small: bool, may_evict: bool) -> bool:
        """Whether to serve it on the event loop. An eviction or another call could hold that up."""
        return (self._is_alone(session) or small) and not (may_evict or self._maintaining)

    def _is_alone(self, session: int) -> bool:
        """A lone client waits for each answer anyway, so a thread would only add its wake-up."""
        self._in_a_row = self._in_a_row + 1 if session == self._last_session else 0
        self._last_session = session
        return self._in_a_row > _ALONE_AFTER

    @staticmethod
    def _on(pool: ThreadPoolExecutor, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(pool, work)


def _outcome(error: BaseException | None) -> tuple[int, str]:
    return (status_of(error).value[0], details_of(error)) if error else (0, "")


# In a user's words, where the call's name would puzzle.
_ACTIONS = {
    "CanReach": "saving or loading",
    "OpenTable": "making a table",
    "Claim": "the first connection to fresh servers",
    "Reset": "clearing or loading",
    "EraseRows": "removing rows",
}
