"""Applies each client's pushes once and in order, and holds pulls back until they can see them.

It all runs on the event loop, so a waiting request holds no thread.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from tf_ps.errors import ServerUnavailableError

# Forgetting a session is safe: its next request says how far it had come.
IDLE_SECONDS = 24 * 3600


class Session:
    def __init__(self) -> None:
        self.last_used = time.monotonic()
        self._done = 0
        self._applying = 0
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
        while not self._is_past(number):
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append((number, waiter))
            await waiter

    async def push(self, number: int, apply: Callable[[], Awaitable[None]]) -> None:
        if number < 1:
            raise ValueError("Pushes are numbered from 1.")
        await self.wait_for(number - 1)
        while self._applying == number:  # a repeat that overtook the answer to its original
            await self.wait_for(number)
        if number > self._done:
            self._applying = number
            # A client that hangs up cancels this handler, but not a push that has begun.
            await asyncio.shield(self._apply(number, apply))
        elif number in self._refusals:
            raise self._refusals[number]

    async def _apply(self, number: int, apply: Callable[[], Awaitable[None]]) -> None:
        try:
            await apply()
            self._done = max(self._done, number)
        except ServerUnavailableError:
            raise  # the client will send it again
        except Exception as error:
            self._refusals[number] = error
            self._done = max(self._done, number)
            raise
        finally:
            self._applying = 0
            self._wake()

    def _is_past(self, number: int) -> bool:
        return self._done >= number and not 0 < self._applying <= number

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for number, waiter in waiters:
            if waiter.cancelled():
                continue
            if self._is_past(number):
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

    def forget_idle(self) -> None:
        oldest = time.monotonic() - IDLE_SECONDS
        self._sessions = {key: s for key, s in self._sessions.items() if s.last_used > oldest}
