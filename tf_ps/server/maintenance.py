"""The rule that a table has one save, load, removal or other maintenance call at a time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tf_ps.errors import PostponedError, TableError
from tf_ps.protos import tf_ps_pb2 as pb

LONGEST_LEASE = 60.0
_MOST_WAITING = 4096


@dataclass
class _Lease:
    purpose: str
    seconds: float
    expires: float = 0.0
    calls: int = 0  # under way. The next holder must not begin beside them.

    def renew(self) -> None:
        self.expires = time.monotonic() + self.seconds

    @property
    def has_expired(self) -> bool:
        return not self.calls and time.monotonic() > self.expires


class MaintenanceLock:
    """One table's lock on one server: a queue of leases, of which the first holds it.

    An expired lease is taken away only when another client asks for the lock, so a process that was
    merely paused goes on. Once it is taken away, that holder's calls are refused. Thread-safe.
    """

    def __init__(self, table: str) -> None:
        self._table = table
        self._mutex = threading.Lock()
        self._leases: dict[int, _Lease] = {}
        # Without etcd no lock is journaled. Until one is granted, an earlier holder is believed.
        self._was_granted = False

    def request(self, request: pb.LockRequest, clean_up: Callable[[], None]) -> pb.LockResponse:
        """`clean_up` deals with what an expired holder has left."""
        holder = request.table.holder
        if not (holder and 0 < request.seconds <= LONGEST_LEASE):
            raise ValueError(f"A lock needs a holder, and a lease of up to {LONGEST_LEASE:g} s.")
        with self._mutex:
            if holder not in self._leases:
                if request.renewal and self._was_granted:
                    return pb.LockResponse()
                if len(self._leases) >= _MOST_WAITING:
                    self._remove_expired(clean_up)
                if len(self._leases) >= _MOST_WAITING:
                    raise PostponedError(f"The lock of table '{self._table}' is busy", pb.BUSY)
                self._leases[holder] = _Lease(request.purpose[:100], request.seconds)
            self._leases[holder].renew()
            if not request.renewal:
                self._remove_expired(clean_up)
            self._was_granted = True
            first, lease = next(iter(self._leases.items()), (0, _Lease("", 0)))
            return pb.LockResponse(held=first == holder, purpose=lease.purpose)

    def release(self, holder: int) -> None:
        with self._mutex:
            if lease := self._leases.get(holder):
                lease.seconds = lease.expires = 0
                if not lease.calls:
                    del self._leases[holder]

    def if_expired(self, clean_up: Callable[[], None]) -> None:
        """Calls `clean_up` if the holder seems dead. It keeps the lock, in case it is not."""
        with self._mutex:
            if self._leases and next(iter(self._leases.values())).has_expired:
                clean_up()

    def check_free(self, clean_up: Callable[[], None]) -> None:
        """For a client that takes no locks, and tries again when told that the server is busy."""
        with self._mutex:
            self._remove_expired(clean_up)
            for lease in self._leases.values():
                raise PostponedError(
                    f"With another client's {lease.purpose}, table '{self._table}' is busy", pb.BUSY
                )

    @contextmanager
    def held_by(self, holder: int) -> Iterator[None]:
        """Refuses a call of one who has lost the lock, and keeps it from being lost meanwhile."""
        with self._mutex:
            if self._was_granted and next(iter(self._leases), None) != holder:
                raise TableError(
                    f"This process fell silent while it held the lock of table '{self._table}', "
                    "and another one has taken it over. Make the call again."
                )
            lease = self._leases.get(holder) or _Lease("", 0)
            lease.calls += 1
        try:
            yield
        finally:
            with self._mutex:
                lease.calls -= 1
                lease.renew()

    def _remove_expired(self, clean_up: Callable[[], None]) -> None:
        expired = [holder for holder, lease in self._leases.items() if lease.has_expired]
        if expired and expired[0] == next(iter(self._leases)):
            clean_up()
        for holder in expired:
            del self._leases[holder]
