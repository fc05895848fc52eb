"""A table in a layer's config, and the table that such a config brings back."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from typing import Any

import keras

from tf_ps.cluster.cluster import default_cluster
from tf_ps.layers.table_layer import TableLayer
from tf_ps.layers.table_state import version
from tf_ps.settings.snapshots import Snapshots
from tf_ps.settings.table_settings import TableSettings
from tf_ps.table.table import Table

_RULES = ("optimizer", "wide_optimizer")


@dataclass
class _Revival:
    config_id: str
    version: float
    users: set[str]


_revivals: weakref.WeakKeyDictionary[Table, _Revival] = weakref.WeakKeyDictionary()
_given: ContextVar[Mapping[str, Table] | None] = ContextVar("tables", default=None)


@contextmanager
def using(tables: Mapping[str, Table]) -> Iterator[None]:
    """Configs bring back these tables, by name, whatever their own settings say."""
    token = _given.set(tables)
    try:
        yield
    finally:
        _given.reset(token)


def describe(user: TableLayer) -> dict[str, Any]:
    """Without the servers' addresses: a model opens wherever its reader is connected."""
    table = user.table
    rates = {name: getattr(getattr(table._settings, name), "learning_rate", 0) for name in _RULES}
    return {
        "name": table.name,
        "id": f"{table._handle.id:x}",
        "user": f"{id(user):x}",
        "settings": table._settings.to_json(),
        "schedules": {
            name: keras.saving.serialize_keras_object(rate)
            for name, rate in rates.items()
            if callable(rate)
        },
        "read_only": table.read_only,
        "snapshots": asdict(table.snapshots),
    }


def revive(config: dict[str, Any]) -> Table:
    """Layers that shared a table share its successor.

    Keras does not say where one model's configs end. The next begins when a `user` asks again, or
    once the table has been loaded or trained.
    """
    if given := _given.get():
        return given[config["name"]]
    connection, user = default_cluster()._connection, config["user"]
    for table, revival in reversed(list(_revivals.items())):
        if revival.config_id != config["id"]:
            continue
        # On servers the name is the identity, so the rows are shared whatever has happened to them.
        untouched = revival.version == version(table) or bool(connection.addresses)
        if untouched and table.cluster._connection is connection and user not in revival.users:
            revival.users.add(user)
            return table
        break

    settings = TableSettings.from_json(config["settings"])
    for name, schedule in config["schedules"].items():
        rate = keras.saving.deserialize_keras_object(schedule)
        settings = replace(settings, **{name: replace(getattr(settings, name), learning_rate=rate)})
    table = Table._from_settings(config["name"], settings, None, config["read_only"])
    table.snapshots = Snapshots(**config["snapshots"])
    _revivals[table] = _Revival(config["id"], version(table), {user})
    return table
