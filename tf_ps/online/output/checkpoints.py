"""Saves all that an online job has learnt."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tf_ps.distribute.asynchronous.shared_optimizer import server_optimizer_of, shared_optimizer_of
from tf_ps.online.phase import Phase
from tf_ps.releases.artefact import Draft, pack, save_id
from tf_ps.releases.donefiles import Entry
from tf_ps.releases.store import Store
from tf_ps.table import saving
from tf_ps.table.dense import blocks_of
from tf_ps.table.table import Table, handle_of


def save(
    output: Store, entry: Entry, tables: Mapping[str, Table], phases: Sequence[Phase], **state: Any
) -> None:
    every = {**tables, **{t.name: t for phase in phases for t in optimizer_tables(phase)}}
    draft = Draft(output, entry, list(every))
    for phase in phases:
        phase._add_network(draft)
        values = [variable.numpy() for variable in phase.model.optimizer.variables]
        draft.add(f"{phase.name}.optimizer.npz", pack(values))
    for name, table in every.items():
        folder = draft.table_folder(name)
        saving.save_checkpoint(handle_of(table), folder, save_id(entry, name))
    draft.finish(phases=[phase.name for phase in phases], **state)


def describe_optimizer(phase: Phase) -> dict[str, Any]:
    """As the job sets it up, before any callback has changed its rate."""
    optimizer = phase.model.optimizer
    shared = shared_optimizer_of(phase.model)
    on_servers = None if shared is None else server_optimizer_of(shared)
    kinds = [optimizer, getattr(optimizer, "inner_optimizer", None), on_servers]
    return {
        "kind": "/".join(type(each).__name__ for each in kinds if each is not None),
        "learning_rate": [float(v.numpy()) for v in optimizer.variables if is_rate(v)],
    }


def is_rate(variable: keras.Variable) -> bool:
    return variable.name == "learning_rate"


def optimizer_tables(phase: Phase) -> list[Table]:
    shared = shared_optimizer_of(phase.model)
    return [blocks_of(table) for table in shared.tables] if shared else []
