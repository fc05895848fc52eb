"""Takes and keeps tables' maintenance locks. tf_ps/server/maintenance.py has the servers' side."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tf_ps.client.connection import PlacedTable, abandoned, holders, in_parallel, new_id
from tf_ps.errors import NotPermittedError, TableError, UnknownCallError
from tf_ps.protos import tf_ps_pb2 as pb

logger = logging.getLogger("tf_ps")

# How long a dead client keeps the others waiting.
LEASE_SECONDS = 10.0
_RENEWALS_PER_LEASE = 5
_LONGEST_PAUSE, _SAY_AFTER, _SAY_EVERY = 0.1, 5.0, 60.0
# A server that is slower than this to take a lock back may be down, and the lease ends anyway.
_RELEASE_SECONDS = 1.0


@contextmanager
def locked(purpose: str, *tables: PlacedTable) -> Iterator[None]:
    """Waits for the tables' locks. The calling thread may hold them already.

    Ask for several at once, so that they are taken in the same order by everyone.
    """
    with ExitStack() as stack:
        for table in sorted(tables, key=lambda table: table.id):
            if table.id not in holders.get():
                stack.enter_context(_holding(table, purpose))
        yield


def clear(table: PlacedTable) -> None:
    with locked("clear", table):
        table.reset(loading=False)


def drop(table: PlacedTable) -> None:
    with locked("drop", table):
        table.transport.flush()
        table.connection.each("DropTable", table.ref)


@contextmanager
def _holding(table: PlacedTable, purpose: str) -> Iterator[None]:
    holder, done = new_id(), threading.Event()
    first, *others = leases = [
        _Lease(table, server, holder, purpose, done) for server in range(table.connection.servers)
    ]
    try:
        try:
            # Server 0 decides the order. On the others, the last holder is at most still leaving.
            first.acquire(leases)
            in_parallel(lambda lease: lease.acquire(leases), others)
        except (UnknownCallError, NotPermittedError):
            # A server from before locks, or a read-only token, which must not hold writers up.
            holder = 0
        token = holders.set({**holders.get(), table.id: holder})
        try:
            yield
        finally:
            holders.reset(token)
    finally:
        done.set()
        deadline = time.monotonic() + _RELEASE_SECONDS
        for lease in leases:
            lease.await_release(deadline)


class _Lease:
    """On one server. It has a thread of its own, so that a server that is away costs no other."""

    def __init__(
        self, table: PlacedTable, server: int, holder: int, purpose: str, done: threading.Event
    ) -> None:
        self.is_lost = False
        self._table, self._server, self._purpose, self._done = table, server, purpose, done
        self._ref = table.ref(server)
        self._ref.holder = holder
        self._keeper = threading.Thread(target=self._keep, name="tf_ps_lease", daemon=True)
        self._is_held = self._is_queued = False

    def acquire(self, all_leases: list["_Lease"]) -> None:
        began, given_up = time.monotonic(), abandoned.get() or threading.Event()
        say_at = began + _SAY_AFTER
        while not (answer := self._ask(renewal=False)).held:
            if any(lease.is_lost for lease in all_leases):
                raise TableError(
                    f"This process lost the lock of table '{self._table.name}' while taking it, "
                    f"so its {self._purpose} did not begin. Make the call again."
                )
            if (now := time.monotonic()) > say_at and self._server == 0:
                say_at = now + _SAY_EVERY
                logger.warning(
                    "Waiting for another client's %s of table '%s'.",
                    answer.purpose,
                    self._table.name,
                )
            if given_up.wait(min(0.001 + (now - began) / 10, _LONGEST_PAUSE)):
                raise KeyboardInterrupt
        self._is_held = True

    def await_release(self, deadline: float) -> None:
        if self._keeper.ident:
            self._keeper.join(max(deadline - time.monotonic(), 0))
        elif self._is_queued:
            self._release()

    def _ask(self, renewal: bool) -> pb.LockResponse:
        request = pb.LockRequest(
            table=self._ref, purpose=self._purpose, seconds=LEASE_SECONDS, renewal=renewal
        )
        answer = self._table.connection.call(self._server, "Lock", request)
        if not self._is_queued:
            self._is_queued = True
            with suppress(RuntimeError):  # no thread can start while the interpreter exits
                self._keeper.start()
        return answer

    def _keep(self) -> None:
        while not self._done.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            # ValueError: the channel was closed. Whatever is wrong, the holder's next call says so.
            with suppress(TableError, ValueError):
                if self._is_held and not self._ask(renewal=True).held:
                    self.is_lost = True
        self._release()

    def _release(self) -> None:
        with suppress(TableError, ValueError):
            self._table.connection.call(self._server, "Unlock", self._ref)
