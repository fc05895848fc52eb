"""Applies each client's pushes once and in order, and holds pulls back until they can see them.

It all runs on the event loop, so a waiting request holds no thread.
"""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.server.limits import MAX_SESSIONS, keep_newest

# Forgetting a session is safe: its next request says how far it had come.
IDLE_SECONDS = 24 * 3600
_REMEMBERED_REFUSALS = 16 * _native.MOST_IN_BUNDLE  # twice what a client can have on their way


class Session:
    def __init__(self) -> None:
        self.last_used = time.monotonic()
        self._done = 0
        self._applying = 0  # the first push of the work that is under way
        self._applied = 0  # the last that such work has reported
        self._work: asyncio.Future[None] | None = None
        self._refusals: dict[int, BaseException] = {}
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []

    def settle(self, settled: int) -> None:
        self.last_used = time.monotonic()
        if self._refusals:
            self._refusals = {n: error for n, error in self._refusals.items() if n > settled}
        if settled > self._done:
            self._done = settled
            self._wake()

    async def wait_for(self, number: int) -> None:
        """Returns once every push up to `number` has been dealt with."""
        while not self.is_past(number):
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append((number, waiter))
            try:
                await waiter
            except asyncio.CancelledError:
                self._waiters = [each for each in self._waiters if each[1] is not waiter]
                raise

    def is_next(self, number: int) -> bool:
        return self.is_past(number - 1)

    def is_past(self, number: int) -> bool:
        return self._done >= number and not 0 < self._applying <= number

    def refusal_of(self, number: int) -> BaseException | None:
        return self._refusals.get(number)

    def note_applied(self, number: int) -> None:
        """For work that goes on to later pushes. Any thread may call it, and `record` too."""
        self._applied = number

    def record(self, session_id: int, number: int) -> jb.Session:
        """What a journal must hold of this session once the push of `number` is applied."""
        refusals = [
            jb.Refusal(sequence=n, invalid=isinstance(error, ValueError), message=str(error))
            for n, error in self._refusals.items()
        ]
        return jb.Session(id=session_id, done=max(self._done, number), refusals=refusals)

    def restore(self, record: jb.Session) -> None:
        self._done = record.done
        for refusal in record.refusals:
            kind = ValueError if refusal.invalid else TableError
            self._refusals[refusal.sequence] = kind(refusal.message)

    @property
    def is_busy(self) -> bool:
        return bool(self._applying or self._waiters)

    async def push(self, number: int, apply: Callable[[], Awaitable[None] | None]) -> None:
        """`apply` returns None if it has finished already.

        It may apply the following pushes as well, if it calls `note_applied` for each, this one
        included. What it raises is then the outcome of the push after the last of those.
        """
        if number < 1:
            raise ValueError("Pushes are numbered from 1.")
        await self.wait_for(number - 1)
        # A repeat that overtook the answer to its original, which may yet end without effect.
        while self._applying == number and self._work:
            await asyncio.wait([self._work])
        if number <= self._done:
            if number in self._refusals:
                raise copy.copy(self._refusals[number])
            return
        self._applying = number
        try:
            pending = apply()
        except Exception as error:
            self._end(number, error)
            raise
        if pending is None:
            return self._end(number, None)
        self._work = work = asyncio.ensure_future(pending)
        work.add_done_callback(partial(self._end_of_work, number))
        # A client that hangs up cancels this handler, but not a push that has begun.
        await asyncio.shield(work)

    def _end_of_work(self, number: int, work: "asyncio.Future[None]") -> None:
        if not work.cancelled():  # which only the server's stop does
            self._end(number, work.exception())

    def _end(self, number: int, error: BaseException | None) -> None:
        self._done = max(self._done, self._applied)
        if error:
            number = max(number, self._applied + 1)
        if not isinstance(error, ServerUnavailableError):  # or the client will send it again
            self._done = max(self._done, number)
            if error:
                # A copy, since the traceback holds on to the request's megabytes.
                keep_newest(self._refusals, number, copy.copy(error), _REMEMBERED_REFUSALS)
        self._applying, self._work = 0, None
        self._wake()

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for number, waiter in waiters:
            if waiter.cancelled():
                continue
            if self.is_past(number):
                waiter.set_result(None)
            else:
                self._waiters.append((number, waiter))


class Sessions:
    def __init__(self) -> None:
        self._sessions: dict[int, Session] = {}

    def get(self, session_id: int, settled: int) -> Session:
        session = self._sessions.get(session_id)
        if session is None:
            session = self._sessions[session_id] = Session()
        session.settle(settled)
        return session

    def __len__(self) -> int:
        return len(self._sessions)

    def restore(self, records: Iterable[jb.Session]) -> None:
        for record in records:
            self.get(record.id, 0).restore(record)

    def forget_idle(self) -> None:
        oldest = time.monotonic() - IDLE_SECONDS
        if len(self._sessions) > MAX_SESSIONS:
            times = sorted(session.last_used for session in self._sessions.values())
            oldest = max(oldest, times[-MAX_SESSIONS])
        sessions = self._sessions.items()
        self._sessions = {key: s for key, s in sessions if s.last_used >= oldest or s.is_busy}
