"""Saves and restores all that an online job has learnt."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_ps.distribute.shared_optimizer import shared_optimizer_of
from tf_ps.layers.table_layer import dense_variables
from tf_ps.online.artefact import Artefact, Draft, pack, save_id, unpack
from tf_ps.online.donefiles import Entry
from tf_ps.online.phase import Phase
from tf_ps.online.slot_change import Columns, carried
from tf_ps.online.store import Store
from tf_ps.settings.initializer import ZEROS
from tf_ps.table import loading, saving
from tf_ps.table.table import Table

logger = logging.getLogger("tf_ps")


def save(
    output: Store, entry: Entry, tables: Mapping[str, Table], phases: Sequence[Phase], **state: Any
) -> None:
    every = {**tables, **{t.name: t for phase in phases for t in _optimizer_tables(phase)}}
    draft = Draft(output, entry, list(every))
    for phase in phases:
        phase._add_network(draft)
        values = [variable.numpy() for variable in phase.model.optimizer.variables]
        draft.add(f"{phase.name}.optimizer.npz", pack(values))
    for name, table in every.items():
        folder = draft.table_folder(name)
        saving.save_checkpoint(table._placed, table._refresh(), folder, save_id(entry, name))
    draft.finish(phases=[phase.name for phase in phases], **state)


def describe_optimizer(phase: Phase) -> dict[str, Any]:
    """As the job sets it up, before any callback has changed its rate."""
    optimizer = phase.model.optimizer
    rule = getattr(shared_optimizer_of(phase.model), "_rule", None)
    kinds = [optimizer, getattr(optimizer, "inner_optimizer", None), rule]
    return {
        "kind": "/".join(type(each).__name__ for each in kinds if each is not None),
        "learning_rate": [float(v.numpy()) for v in optimizer.variables if _is_rate(v)],
    }


def restore_table(saved: Artefact, table: Table, exactly: bool) -> None:
    """Unless `exactly`, a table of other optimisers, or an export, gives its weights alone."""
    folder = saved.table_folder(table.name)
    manifest = folder.manifest()
    difference = manifest.settings.schema_difference(table._settings)
    if difference and exactly:
        raise ValueError(
            f"The checkpoint {saved.path} has another schema for table '{table.name}': its "
            f"{difference}. Undo that change, or `start_from` this checkpoint with a new output."
        )
    loading.load(table._placed, folder, bool(difference) or manifest.kind != "checkpoint")


def restore_network(saved: Artefact, phase: Phase) -> bool:
    """Returns whether the network is as it was, so that its optimiser's state still fits."""
    if phase.name not in saved.phases:
        logger.warning("%s has no phase '%s', which starts afresh.", saved.path, phase.name)
        return False
    description, variables = (
        json.loads(saved.read(f"{phase.name}.json")),
        dense_variables(phase.model),
    )
    arrays = unpack(saved.read(f"{phase.name}.npz"))
    old, new = Columns(description["slots"], description["dense"]), phase._columns

    def refusal(problem: str) -> ValueError:
        return ValueError(
            f"The network of '{phase.name}' does not fit {saved.path}: {problem}. Undo that "
            "change, or rename the phase, which then starts afresh on the same tables."
        )

    if len(arrays) != len(variables):
        raise refusal(f"it has {len(variables)} weights and seeds, not {len(arrays)}")
    by_slot = phase._by_slot() if new != old else {}
    if new != old and not by_slot:
        raise refusal("its slots have changed, and it has no `slot_layers`")
    # Zeros keep a new slot out of the predictions until it is learnt, but never would be if its
    # vectors began as zeros too.
    silent = all(table._settings.initializer != ZEROS for table in phase.tables)
    for place, variable in enumerate(variables):
        if id(variable) in by_slot:
            fresh = variable.numpy() * (0 if by_slot[id(variable)] and silent else 1)
            if (moved := carried(arrays[place], old, fresh, new)) is None:
                raise refusal(
                    f"'{variable.path}' had the shape {arrays[place].shape} for {len(old.slots)} "
                    f"slots and {len(old.dense)} numbers, and has {tuple(variable.shape)} "
                    f"for {len(new.slots)} and {len(new.dense)}, which are not blocks of one width"
                )
            arrays[place] = moved
        elif arrays[place].shape != tuple(variable.shape):
            shapes = f"{tuple(variable.shape)}, not {arrays[place].shape}"
            raise refusal(f"'{variable.path}' has the shape {shapes}")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
    if new != old:
        logger.info("The slots of '%s' have changed: %s.", phase.name, new.difference(old))
    return new == old


def restore_optimizer(
    saved: Artefact, phase: Phase, setup: dict[str, Any], on_servers: bool
) -> None:
    """`setup` is from `describe_optimizer`. Only one process restores what is `on_servers`."""
    if saved.kind != "checkpoint":
        return
    before, variables = saved.fields["optimizers"][phase.name], phase.model.optimizer.variables
    arrays, tables = unpack(saved.read(f"{phase.name}.optimizer.npz")), _optimizer_tables(phase)
    fits = before["kind"] == setup["kind"] and [*map(np.shape, arrays)] == [
        tuple(variable.shape) for variable in variables
    ]
    if not fits or any(_differs(saved, table) for table in tables):
        logger.warning(
            "The optimiser of '%s' is another than before, and starts afresh.", phase.name
        )
        return
    for variable, array in zip(variables, arrays, strict=True):
        if not _is_rate(variable) or before["learning_rate"] == setup["learning_rate"]:
            variable.assign(array)
    for table in tables if on_servers else ():
        restore_table(saved, table, exactly=True)


def _is_rate(variable: Any) -> bool:
    return variable.name == "learning_rate"


def _differs(saved: Artefact, table: Table) -> bool:
    if table.name not in saved.tables:
        return True
    return bool(
        saved.table_folder(table.name).manifest().settings.schema_difference(table._settings)
    )


def _optimizer_tables(phase: Phase) -> list[Table]:
    shared = shared_optimizer_of(phase.model)
    return [table._blocks for table in shared.tables] if shared else []
