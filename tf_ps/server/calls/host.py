"""What a server process serves: one part of a cluster's keys, or under etcd many partitions."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from tf_ps import _native
from tf_ps.errors import UnknownCallError
from tf_ps.rpc.credentials import Right
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.calls.handlers import Handlers
from tf_ps.server.wal.journal import Journal

if TYPE_CHECKING:
    from prometheus_client import Metric


class Host(Protocol):
    has_partitions: bool

    @property
    def stats(self) -> _native.RequestStats: ...

    @property
    def is_open(self) -> bool: ...

    @property
    def jobs_are_over(self) -> bool: ...

    def handlers_for(self, metadata: Mapping[str, str]) -> Handlers | None:
        """None if the call is for the process as a whole, and so for `answer`."""

    async def answer(self, method: str, right: Right, message: bytes) -> bytes: ...

    async def recover(self, address: str) -> None:
        """`address` is where gRPC listens."""

    def stop_recovery(self) -> None: ...

    def open(self, data_connections: DataConnections) -> None: ...

    async def tidy(self) -> None:
        """Called every second. If it raises, the server ends."""

    async def stop(self) -> None:
        """Ends the calls that would never end by themselves."""

    def close(self) -> None:
        """After the last call, on the event loop."""

    def serving(self) -> list[Handlers]:
        """Those that take clients' calls."""

    def journals(self) -> list[Journal]:
        """Also those of backups."""

    def metrics(self) -> Iterator["Metric"]:
        """Its own, beside those of every server."""


class SingleHost:
    """A server of a fixed list."""

    has_partitions = False

    def __init__(self, handlers: Handlers) -> None:
        self._handlers, self.stats = handlers, handlers.stats

    @property
    def is_open(self) -> bool:
        return self._handlers.is_open

    @property
    def jobs_are_over(self) -> bool:
        return self._handlers.coordinator.jobs_are_over

    def handlers_for(self, metadata: Mapping[str, str]) -> Handlers:
        return self._handlers

    async def answer(self, method: str, right: Right, message: bytes) -> bytes:
        raise UnknownCallError("This server was started without --etcd.")

    async def recover(self, address: str) -> None:
        await self._handlers.recover()

    def stop_recovery(self) -> None:
        if journal := self._handlers.journal:
            journal.stop()

    def open(self, data_connections: DataConnections) -> None:
        self._handlers.open()
        data_connections.listen()
        data_connections.serve(0, self._handlers.steps.native)

    async def tidy(self) -> None:
        await self._handlers.tidy()

    async def stop(self) -> None:
        self._handlers.coordinator.close()

    def close(self) -> None:
        self._handlers.close()
        if journal := self._handlers.journal:
            journal.close()

    def serving(self) -> list[Handlers]:
        return [self._handlers] if self.is_open else []

    def journals(self) -> list[Journal]:
        return [self._handlers.journal] if self._handlers.journal else []

    def metrics(self) -> Iterator["Metric"]:
        return iter(())
