"""Saves all that an online job has learnt."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from tf_ps.distribute.asynchronous.shared_optimizer import server_optimizer_of, shared_optimizer_of
from tf_ps.online.phase import Phase
from tf_ps.online.running_phase import RunningPhase
from tf_ps.releases.artefact import Draft, pack, save_id
from tf_ps.releases.donefiles import Entry
from tf_ps.releases.store import Store
from tf_ps.table import saving
from tf_ps.table.handle import Handle
from tf_ps.table.table import Table, handle_of


def save(
    output: Store,
    entry: Entry,
    tables: Mapping[str, Table],
    phases: Sequence[Phase],
    shared: Iterable[Handle] = (),
    **state: Any,
) -> None:
    """`shared` are the tables in which the servers keep the phases' dense weights."""
    every = {name: handle_of(table) for name, table in tables.items()}
    every |= {table.placed.name: table for table in shared}
    draft = Draft(output, entry, list(every))
    for phase in phases:
        phase._add_network(draft)
        values = [variable.numpy() for variable in phase.model.optimizer.variables]
        draft.add(f"{phase.name}.optimizer.npz", pack(values))
    for name, table in every.items():
        folder = draft.table_folder(name)
        saving.save_checkpoint(table, folder, save_id(entry, name))
    draft.finish(phases=[phase.name for phase in phases], **state)


def describe_optimizer(running: RunningPhase) -> dict[str, Any]:
    """As the job sets it up, before any callback has changed its rate."""
    optimizer = running.phase.model.optimizer
    shared = shared_optimizer_of(running.phase.model)
    on_servers = None if shared is None else server_optimizer_of(shared)
    kinds = [optimizer, getattr(optimizer, "inner_optimizer", None), on_servers]
    names = [type(each).__name__ for each in kinds if each is not None]
    return {
        "kind": "/".join(names + ["on the servers"] * bool(running.remote_name)),
        "learning_rate": [float(v.numpy()) for v in optimizer.variables if is_rate(v)],
    }


def is_rate(variable: keras.Variable) -> bool:
    return variable.name == "learning_rate"
