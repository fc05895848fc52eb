"""Watches the calls under way: says whom they wait for, and lets Ctrl-C end the wait."""

import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tf_ps import _native
from tf_ps._periodic import Periodic
from tf_ps.client.data_connection import DataConnection

logger = logging.getLogger("tf_ps")

_GLANCE = 0.2
_STALLED_AFTER = 0.5
# Silence gets longer than a refusal does: a busy server is silent too.
_SAY_AFTER_REFUSAL, _SAY_AFTER_SILENCE, _SAY_EVERY = 1.0, 5.0, 30.0
_IMPATIENT_FOR = 10.0
_MOST_PATIENCE_WITH_CONNECTION = 4.0  # below _SAY_AFTER_SILENCE: only gRPC's waits are reported


@dataclass(eq=False)
class Wait:
    deadline: float
    since: float
    reason: str = ""  # why the last attempt failed
    expected: float = 0  # the seconds for which silence is no news

    def stalled_for(self, now: float) -> float:
        return now - self.since - (0 if self.reason else self.expected)


class Waits:
    """The calls to one server."""

    def __init__(
        self, data_connection: DataConnection, timeout: float, expects_refusals: bool
    ) -> None:
        """With `expects_refusals`, as during a failover, they are no more news than silence."""
        self._data_connection = data_connection
        self._say_after_refusal = _SAY_AFTER_SILENCE if expects_refusals else _SAY_AFTER_REFUSAL
        self._patience_with_connection = min(timeout / 4, _MOST_PATIENCE_WITH_CONNECTION)
        self._waits: set[Wait] = set()
        self._said_at = self._impatient_until = 0.0

    @property
    def address(self) -> str:
        return self._data_connection.address

    @property
    def is_stalled(self) -> bool:
        return bool(self.stalled()) or self._data_connection.longest_wait > _STALLED_AFTER

    @property
    def is_refused(self) -> bool:
        return any(wait.reason for wait in self._waits.copy())

    @property
    def impatient(self) -> bool:
        """Ctrl-C ended a wait for this server, so the way out of the program waits no more."""
        return time.monotonic() < self._impatient_until

    @contextmanager
    def waiting(self, seconds: float, expected: float, waited: float) -> Iterator[Wait]:
        since = time.monotonic() - min(waited, seconds / 2)
        wait = Wait(since + seconds, since, expected=expected)
        self._waits.add(wait)
        try:
            yield wait
        except KeyboardInterrupt:
            self.note_interrupt()
            raise
        finally:
            self._waits.discard(wait)

    def note_answer(self) -> None:
        if (self._said_at or self._impatient_until) and not self.stalled():
            if self._said_at:
                logger.warning("The table server at %s answers again.", self.address)
            self._said_at = self._impatient_until = 0.0

    def note_interrupt(self) -> None:
        if self.is_stalled:
            self._impatient_until = time.monotonic() + _IMPATIENT_FOR

    def drop_silent_connection(self) -> None:
        """Whether the server or only the data connection has gone, gRPC will find out."""
        if self._data_connection.longest_wait > (
            0 if self.impatient else self._patience_with_connection
        ):
            self._data_connection.drop()

    def stalled(self) -> list[Wait]:
        now = time.monotonic()
        return [wait for wait in self._waits.copy() if wait.stalled_for(now) > _STALLED_AFTER]

    def report(self) -> None:
        now = time.monotonic()
        for wait in self.stalled():
            due = self._say_after_refusal if wait.reason else _SAY_AFTER_SILENCE
            if wait.stalled_for(now) > due and (
                not self._said_at or now - self._said_at > _SAY_EVERY
            ):
                self._said_at = now
                logger.warning(
                    "Waiting for the table server at %s, for up to %.0f s more: %s.",
                    self.address,
                    max(wait.deadline - now, 0),
                    wait.reason or "it does not answer",
                )


class Watch(Periodic):
    """A thread, because those who wait are inside gRPC or a TensorFlow kernel."""

    def __init__(self, servers: Sequence[Waits], interrupt: Callable[[], None]) -> None:
        super().__init__("tf_ps_watch", _GLANCE, self._glance)
        self._servers, self._interrupt = servers, interrupt
        self._interrupts = _native.watch_interrupts()[0] if _ctrl_c_raises() else None
        self.start()

    def _glance(self) -> None:
        pressed = self._ctrl_c_was_pressed()
        for server in self._servers:
            server.report()
            if pressed:
                server.note_interrupt()
            server.drop_silent_connection()
            if server.impatient and server.stalled():
                self._interrupt()

    def _ctrl_c_was_pressed(self) -> bool:
        if not _ctrl_c_raises():
            self._interrupts = None
            return False
        before = self._interrupts
        self._interrupts, overlooked = _native.watch_interrupts()
        return overlooked or before not in (None, self._interrupts)


def _ctrl_c_raises() -> bool:
    """A program with a handler of its own may mean to finish its step."""
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler
