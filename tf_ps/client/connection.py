"""The way to a cluster's servers, and to one table on them."""

import json
import math
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.message import Message

from tf_ps import _native
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import tf_ps_pb2 as pb

if TYPE_CHECKING:
    from tf_ps.client.routes import Routes

T = TypeVar("T")
R = TypeVar("R")

# On the threads of `in_parallel`, which Ctrl-C does not reach: set once their caller has had one.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
# By table id, the holder under which this thread has the table's maintenance lock.
holders: ContextVar[Mapping[int, int]] = ContextVar("holders", default=MappingProxyType({}))


def new_id() -> int:
    """Not from `random`, which users seed. It fits an op's signed attribute."""
    return secrets.randbits(62) + 1


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int = 64) -> list[R]:
    """Results in order. After a failure nothing new starts, and what had started is awaited."""
    items = list(items)
    if len(items) <= 1:
        return [work(item) for item in items]
    given_up = abandoned.get() or threading.Event()
    context = copy_context()
    context.run(abandoned.set, given_up)
    pool = ThreadPoolExecutor(threads, "tf_ps_call")
    try:
        return list(pool.map(lambda item: context.copy().run(work, item), items))
    except (KeyboardInterrupt, SystemExit):
        given_up.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


class Connection(ABC):
    """Under etcd, each of its `servers` is a partition, wherever that is at the time."""

    addresses: tuple[str, ...] = ()  # as they were given
    cluster_id = 0
    servers = 1
    has_tls = False
    timeout = math.inf  # the seconds after which a silent server counts as down
    routes: "Routes | None" = None

    @abstractmethod
    def call(self, server: int, method: str, request: Message) -> Any:
        """Makes one call of the table service or the coordinator, other than `STEP_CALLS`."""

    @abstractmethod
    def open(self, name: str, settings: TableSettings | None) -> "PlacedTable":
        """Makes or finds a table. Without `settings` it must exist."""

    @abstractmethod
    def tables(self) -> list["PlacedTable"]: ...

    @abstractmethod
    def serving_transport(self, rows_id: int, name: str, width: int) -> _native.Transport:
        """To serving rows that are held."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Waits for this process's pushes to all tables, and raises if one failed."""

    def processes(self) -> Sequence[str]:
        """The addresses of the server processes that there are now."""
        return self.addresses

    def homes(self) -> Sequence[str]:
        """For each of `servers`, which of the `processes` it is in."""
        return self.addresses

    def purge(self) -> None:
        self.each("Purge", lambda _: pb.Empty())

    def identity(self, server: int) -> pb.Identity:
        return pb.Identity(cluster_id=self.cluster_id, index=server, count=self.servers)

    def each(self, method: str, request: Callable[[int], Message]) -> list[Any]:
        """Calls all servers at once."""
        return in_parallel(lambda i: self.call(i, method, request(i)), range(self.servers))

    def forget(self, table: "PlacedTable") -> None:  # noqa: B027
        """Frees what this process holds for a table that it has dropped."""

    def after_flush(self, table: "PlacedTable") -> None:  # noqa: B027
        """Called when all of this process's pushes to `table` have been applied."""


class PlacedTable:
    """One table, as this process reaches it. All handles of the table share it."""

    def __init__(self, connection: Connection, info: pb.TableInfo, transport: _native.Transport):
        self.connection, self.transport = connection, transport
        self.id, self.name = info.id, info.name
        self.rows_when_opened = 0  # on servers
        self.settings = TableSettings.from_json(json.loads(info.settings))

    def ref(self, server: int) -> pb.TableRef:
        holder = holders.get().get(self.id, 0)
        return pb.TableRef(id=self.id, name=self.name, server=server, holder=holder)

    def each(self, method: str, request_type: Callable[..., Message], **fields: Any) -> list[Any]:
        return self.connection.each(method, lambda i: request_type(table=self.ref(i), **fields))

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """After a refused push, learns the generation, or every later push would be refused too."""
        try:
            yield
        except ServerUnavailableError:
            raise
        except TableError:
            with suppress(TableError):
                self._describe(False)
            raise

    def flush(self) -> None:
        with self.catching_up():
            self.transport.flush()
        self.connection.after_flush(self)

    def rows_by_process(self, infos: Sequence[pb.TableInfo]) -> list[int]:
        homes = self.connection.homes() or [""]
        rows = dict.fromkeys((*self.connection.processes(), *homes), 0)
        for home, info in zip(homes, infos, strict=True):
            rows[home] += info.rows
        return list(rows.values())

    def describe(self, with_totals: bool = False, after_load: bool = False) -> list[pb.TableInfo]:
        """Each server's part, after this process's pushes, and if asked after anyone's load."""
        self.flush()
        return self._describe(with_totals, after_load)

    def _describe(self, with_totals: bool, after_load: bool = False) -> list[pb.TableInfo]:
        how = {"with_totals": with_totals, "after_load": after_load}
        infos = self.each("DescribeTable", pb.DescribeTableRequest, **how)
        self.transport.follow(max(i.epoch for i in infos), max(i.step for i in infos))
        return infos

    def set_policy(self, settings: TableSettings) -> None:
        self.flush()
        self.each("SetPolicy", pb.SetPolicyRequest, settings=json.dumps(settings.to_json()))
        self.settings = settings

    def next_generation(self) -> int:
        return max(info.epoch for info in self.describe()) + 1

    def reset(
        self, loading: bool, generation: int = 0, halvings: pb.Halvings | None = None
    ) -> None:
        """Drops every row, and starts the decay's clock at `halvings`.

        The caller holds the table's maintenance lock.
        """
        generation = generation or self.next_generation()
        self.each("Reset", pb.ResetRequest, epoch=generation, loading=loading, halvings=halvings)
        self.transport.follow(generation, 0)
