"""A table in a layer's config, and the table that such a config brings back."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from typing import Any

import keras

from tf_ps.client.cluster import Cluster, connection_of, default_cluster
from tf_ps.compat import private_api
from tf_ps.config.snapshots import Snapshots
from tf_ps.config.table_settings import TableSettings
from tf_ps.jobs.job import current_job
from tf_ps.layers import copies
from tf_ps.layers.table_state import TableState, version
from tf_ps.table.table import (
    Table,
    handle_of,
    placed_of,
    rows_now,
    settings_of,
    table_from_settings,
)

_OPTIMIZERS = ("optimizer", "wide_optimizer")


@dataclass
class _Revival:
    config_id: str
    version: float
    users: set[str]
    model: object  # stands for the model that it was made for, if any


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


def describe(user: keras.Layer, table: Table | None = None) -> dict[str, Any]:
    """Without the servers' addresses: a model opens wherever its reader is connected."""
    table = table or user.table
    copies.note(config_id := f"{handle_of(table).id:x}")
    rates = {
        name: getattr(getattr(settings_of(table), name), "learning_rate", 0) for name in _OPTIMIZERS
    }
    return {
        "name": table.name,
        "id": config_id,
        "user": f"{id(user):x}",
        "settings": settings_of(table).portable().to_json(),
        "schedules": {
            name: keras.saving.serialize_keras_object(rate)
            for name, rate in rates.items()
            if callable(rate)
        },
        "read_only": table.read_only,
        "snapshots": asdict(table.snapshots),
    }


def table_of(config: dict[str, Any], cluster: Cluster) -> Table:
    """Under the config's name, so on servers it has the rows that are there."""
    settings = TableSettings.from_json(config["settings"])
    for name, schedule in config["schedules"].items():
        rate = keras.saving.deserialize_keras_object(schedule)
        settings = replace(settings, **{name: replace(getattr(settings, name), learning_rate=rate)})
    table = table_from_settings(config["name"], settings, cluster, config["read_only"])
    table.snapshots = Snapshots(**config["snapshots"])
    return table


def revive(config: dict[str, Any]) -> Table:
    """Layers that shared a table share its successor, which has rows of its own in a clone."""
    if given := _given.get():
        return given[config["name"]]
    notes = private_api.notes_of_model_being_made()
    model = None if notes is None else notes.setdefault("model", object())
    if table := _revived_for_a_sibling(config, model):
        return table

    name, cluster = config["name"], default_cluster()
    # A read-only table cannot learn, so a fresh one would be of no use.
    trains_on_servers = cluster.addresses and not config["read_only"]
    if trains_on_servers and copies.is_copy(config["id"]):
        name = copies.name_for_copy(name, cluster)
    table = table_of(config | {"name": name}, cluster)
    is_alone = current_job().workers == 1
    if trains_on_servers and is_alone and not private_api.is_opening_a_file() and rows_now(table):
        warnings.warn(
            f"Table '{name}' has rows on the servers, so the model from this config starts with "
            "them and trains them. For fresh rows, use keras.models.clone_model on it.",
            stacklevel=2,
        )
    copies.note(config["id"])
    _revivals[table] = _Revival(config["id"], version(table), {config["user"]}, model)
    return table


def _revived_for_a_sibling(config: dict[str, Any], model: object) -> Table | None:
    """Of layers that are made one by one, nothing says where one model's end.

    The next then begins when a `user` asks again, or once the table has been loaded or trained.
    """
    for table, revival in reversed(list(_revivals.items())):
        if revival.config_id != config["id"] or revival.model is not model:
            continue
        goes_on = config["user"] not in revival.users and revival.version == version(table)
        if (model or goes_on) and connection_of(table.cluster) is connection_of(default_cluster()):
            revival.users.add(config["user"])
            return table
        break
    return None


def check_not_the_originals(table: Table) -> None:
    """A model whose `__init__` makes its table gives a clone the same name, and so the rows."""
    notes = private_api.notes_of_model_being_made()
    if notes is None or table.read_only or table in _revivals or _given.get():
        return
    if placed_of(table).id in notes.setdefault("checked", set()):
        return
    notes["checked"].add(placed_of(table).id)
    if TableState.has_other_handle(table) and not private_api.is_opening_a_file():
        raise ValueError(
            f"This clone names table '{table.name}' itself, so on the servers it would train the "
            "original's rows. Make the SparseEmbedding outside the model and pass it to "
            "`__init__`, or make a new model with a table of another name."
        )
