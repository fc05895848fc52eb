"""A table's settings in this process, and its link to the ops."""

import hashlib
import json
from typing import Any

from tf_ps import _native
from tf_ps.client.cluster import cluster_at, connection_of
from tf_ps.client.connection import PlacedTable, new_id
from tf_ps.config.optimizers import LearningRate, Optimizer
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb

# For graphs that were traced in another process. Nothing else here would keep their tables alive.
_attached_for_graphs: dict[int, "Handle"] = {}


class Handle:
    def __init__(self, placed: PlacedTable, settings: TableSettings, handle_id: int = 0) -> None:
        _native.keep_freed_memory()
        self.placed, self.id = placed, handle_id or new_id()
        self.client = _native.TableClient(placed.name, settings.to_native(), placed.transport)
        self.client.register(self.id)
        # Schedules stay referenced, so that no two ever share a number.
        self._schedules: list[LearningRate] = []
        self.use(settings)

    def use(self, settings: TableSettings) -> None:
        """Sets what each push carries. The servers are not told."""
        self.settings = settings
        rates = [
            (0.0, number) if number else (optimizer.learning_rate, 0)
            for optimizer, number in zip(self.optimizers(), self.schedule_numbers(), strict=True)
        ]
        self.client.set_policy(settings.to_native(), *rates)  # type: ignore[arg-type]

    def describe(self) -> list[pb.TableInfo]:
        """Also takes in what other processes have made of the policy, except for the rates."""
        infos = self.placed.describe()
        stored = TableSettings.from_json(json.loads(infos[0].settings))
        self.use(stored.with_rates_of(self.settings))
        return infos

    def optimizers(self) -> tuple[Optimizer, Optimizer]:
        return self.settings.optimizer, self.settings.effective_wide_optimizer

    def schedule_numbers(self) -> list[int]:
        """For the deep and the wide optimiser: 0 for a plain rate, or a number for its schedule."""
        rates = [optimizer.learning_rate for optimizer in self.optimizers()]
        self._schedules += [r for r in rates if callable(r) and r not in self._schedules]
        return [self._schedules.index(rate) + 1 if callable(rate) else 0 for rate in rates]

    def rates_now(self) -> list[tuple[float, int]]:
        step = self.placed.transport.steps
        return [
            (float(rate(step) if callable(rate := optimizer.learning_rate) else rate), number)
            for optimizer, number in zip(self.optimizers(), self.schedule_numbers(), strict=True)
        ]

    def op_attributes(self, by_value: bool = False) -> dict[str, Any]:
        """What an op needs to find the table, also from another process.

        Such a process keeps the settings that it first saw. `by_value`, it sees each change.
        """
        description = {
            "name": self.placed.name,
            "id": self.placed.id,
            "servers": self.placed.connection.addresses,
            "settings": self.settings.to_json(),
            "schedules": self.schedule_numbers(),
        }
        text = json.dumps(description)
        digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
        return {"handle": digest if by_value else self.id, "table": text}

    def op_line(self, by_value: bool = False) -> str:
        """The same, for an op that lists several tables."""
        return "{handle} {table}".format(**self.op_attributes(by_value))


def _attach_for_graph(handle_id: int, description: str) -> None:
    wanted = json.loads(description)
    name = wanted["name"]
    if not wanted["servers"]:
        raise TableError(
            f"This graph uses the embedded table '{name}', which lives in another process or no "
            "longer exists. Put the table on servers, or serve it through tf_ps.export."
        )
    placed = connection_of(cluster_at(wanted["servers"])).open(name, None)
    if placed.id != wanted["id"]:
        raise TableError(f"Table '{name}' was dropped and made anew since this graph was traced.")
    settings = TableSettings.from_json(wanted["settings"])
    handle = Handle(placed, settings, handle_id)
    rates = [(now, n) for (now, _), n in zip(handle.rates_now(), wanted["schedules"], strict=True)]
    handle.client.set_policy(settings.to_native(), *rates)
    _attached_for_graphs.setdefault(handle_id, handle).client.register(handle_id)


_native.set_attach(_attach_for_graph)
