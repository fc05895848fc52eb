"""The tables of one server, and its place in its cluster."""

import json
import logging
import threading
from dataclasses import dataclass, field

from tf_ps import _native
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.cold_place import ColdPlace
from tf_ps.server.maintenance import MaintenanceLock

logger = logging.getLogger("tf_ps")


@dataclass
class HostedTable:
    id: int
    name: str
    settings: TableSettings
    native: _native.Table
    lock: MaintenanceLock
    complete: bool = False
    last_export: str = ""
    last_applied: str = ""
    export_under_way: str = ""
    # The list that ReadDeletions is paging through, in the pieces that BeginExport found.
    deletions: list[bytes] = field(default_factory=list)
    changing: threading.Lock = field(
        default_factory=threading.Lock
    )  # for passes and journaled changes
    evictions_reported: int = 0
    evicted_by_shrink: int = 0  # since the process began

    def info(self, with_totals: bool = False) -> pb.TableInfo:
        self.native.finish_upkeep()
        return self.info_at_once(with_totals)

    def info_at_once(self, with_totals: bool = False) -> pb.TableInfo:
        """It may count rows that a sweep has yet to evict."""
        return pb.TableInfo(
            id=self.id,
            name=self.name,
            settings=json.dumps(self.settings.to_json()),
            complete=self.complete,
            last_export=self.last_export,
            last_applied=self.last_applied,
            **self.native.describe(with_totals),
        )

    def check_schema(self, settings: TableSettings) -> None:
        if difference := self.settings.schema_difference(settings):
            raise ValueError(
                f"Table '{self.name}' already has another schema: its {difference}. Use the same "
                "settings, choose another name, or drop the table."
            )

    def check_export(self, export_id: str) -> None:
        if not export_id or export_id != self.export_under_way:
            raise TableError(
                f"Another export, a load or a clear of '{self.name}' overtook this one."
            )

    @property
    def has_budget(self) -> bool:
        return self.settings.retention.max_bytes is not None

    def report_evictions(self) -> None:
        if not self.has_budget:
            return
        evicted = self.native.describe(False)["evicted_for_memory"]
        if evicted > self.evictions_reported:
            logger.warning(
                "Table '%s' reached its memory budget and evicted its %d lowest-scoring rows.",
                self.name,
                evicted - self.evictions_reported,
                extra={"event": "evicted", "table": self.name},
            )
        self.evictions_reported = evicted


class Hosted:
    def __init__(self) -> None:
        self.native, self._identity = _native.HostedTables(), pb.Identity()
        self.tables: dict[int, HostedTable] = {}
        self.lock = threading.Lock()
        self.cold_place = ColdPlace()

    @property
    def identity(self) -> pb.Identity:
        return self._identity

    @identity.setter
    def identity(self, identity: pb.Identity) -> None:
        self._identity = identity
        self.native.set_place(identity.index, identity.count)

    def check_identity(self, expected: pb.Identity) -> None:
        mine = self.identity
        if not mine.cluster_id:
            raise TableError(
                "This server belongs to no cluster. It was restarted or replaced without its "
                "--data-dir, and its rows are gone."
            )
        if (mine.cluster_id, mine.index) != (expected.cluster_id, expected.index):
            raise TableError("Another server than before now answers at this address.")

    def add(self, table_id: int, name: str, settings: TableSettings) -> HostedTable:
        salt = table_id ^ self.identity.cluster_id
        native = _native.Table(name, settings.to_native(self.identity.count), salt)
        self.cold_place.configure(native, settings.tiering, self.identity.count)
        table = HostedTable(table_id, name, settings, native, MaintenanceLock(name))
        self.tables[table_id] = table
        self.native.add(table_id, native)
        return table

    def drop(self, table_id: int) -> HostedTable | None:
        self.native.drop(table_id)
        return self.tables.pop(table_id, None)

    def allocated_bytes(self) -> int:
        return sum(table.native.allocated_bytes for table in list(self.tables.values()))

    def restart_counts(self) -> None:
        """What another process evicted is no news."""
        for table in self.tables.values():
            table.evictions_reported, table.evicted_by_shrink = table.info().evicted_for_memory, 0

    def __getitem__(self, ref: pb.TableRef) -> HostedTable:
        while True:  # if it is dropped between the two, the check says so next time
            self.native.check(ref.id, ref.name, ref.server)
            if table := self.tables.get(ref.id):
                return table
