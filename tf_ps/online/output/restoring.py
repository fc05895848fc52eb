"""Puts an online job back to a checkpoint of its own, or starts it from another job's."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_ps.client.cluster import connection_of
from tf_ps.config.initializer import ZEROS
from tf_ps.jobs.job import Job
from tf_ps.layers.table_layer import dense_variables
from tf_ps.online.output.checkpoints import is_rate
from tf_ps.online.phase import Phase
from tf_ps.online.running_phase import RunningPhase
from tf_ps.online.slot_change import Columns, carried
from tf_ps.releases.artefact import Artefact, unpack
from tf_ps.releases.donefiles import Donefiles
from tf_ps.releases.schedule import Pass, Schedule, numbering_of
from tf_ps.storage.json_text import parse_json
from tf_ps.table import loading
from tf_ps.table.handle import Handle
from tf_ps.table.table import Table, placed_of, settings_of

logger = logging.getLogger("tf_ps")


class Tables(NamedTuple):
    by_name: Mapping[str, Table]
    chosen: Sequence[str] | None  # of another job's; None for all that it has
    is_own: bool  # whether they are restored from this job's own checkpoint


def check_numbering(saved: Artefact, at: Pass, schedule: Schedule, done: Donefiles) -> None:
    """Within a day, the number of the checkpoint's pass must still stand for the same data."""
    in_a_day = at.number or any(entry.at > at for entry in done.releases())
    if (
        saved.fields["numbering"] != numbering_of(schedule)
        and in_a_day
        and at.day >= schedule.start
    ):
        minutes, *hours = saved.fields["numbering"]
        raise ValueError(
            f"The job stopped within {at.day_name}, with passes of {minutes} minutes in the "
            f"hours {hours}. Other passes would skip or repeat data: finish that day as it "
            "was, with it as `end`, and change them then."
        )


def restore(
    saved: Artefact | None,
    phases: Sequence[RunningPhase],
    tables: Tables,
    optimizers: Mapping[str, dict[str, Any]],
    job: Job,
) -> None:
    """Every worker calls it, also for a cold start, and all end with the chief's weights."""
    same = [bool(saved and _restore_network(saved, running.phase)) for running in phases]
    for running in phases:
        running.drop_shared_weights()
    if saved and job.is_chief:
        _restore_tables(saved, tables)
    job.barrier("online", timeout=math.inf)
    for running, is_same in zip(phases, same, strict=True):
        running.build_optimizer()
        job.barrier("online", timeout=math.inf)
        if saved and is_same:
            _restore_optimizer(saved, running, optimizers[running.phase.name], job)
        running.share_the_chiefs_weights()
    for table in tables.by_name.values():
        len(table)  # learns of the chief's load


def _restore_tables(saved: Artefact, tables: Tables) -> None:
    wanted = saved.tables if tables.is_own or tables.chosen is None else tables.chosen
    if absent := set(wanted) - set(saved.tables):
        raise ValueError(f"{saved.path} has no table '{min(absent)}', but {list(saved.tables)}.")
    for name, table in tables.by_name.items():
        if name in wanted:
            _restore_table(saved, table, exactly=tables.is_own)
        else:
            logger.warning("Table '%s' is not loaded, and keeps its %d rows.", name, len(table))


def _restore_table(saved: Artefact, table: Table, exactly: bool) -> None:
    """Unless `exactly`, a table of other optimisers, or an export, gives its weights alone."""
    folder = saved.table_folder(table.name)
    manifest = folder.manifest()
    difference = manifest.settings.schema_difference(settings_of(table))
    if difference and exactly:
        raise ValueError(
            f"The checkpoint {saved.path} has another schema for table '{table.name}': its "
            f"{difference}. Undo that change, or `start_from` this checkpoint with a new output."
        )
    loading.load(placed_of(table), folder, bool(difference) or manifest.kind != "checkpoint")


def _restore_network(saved: Artefact, phase: Phase) -> bool:
    """Returns whether the network is as it was, so that its optimiser's state still fits."""
    if phase.name not in saved.phases:
        logger.warning("%s has no phase '%s', which starts afresh.", saved.path, phase.name)
        return False
    description, variables = (
        parse_json(saved.read(f"{phase.name}.json")),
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
    silent = all(settings_of(table).initializer != ZEROS for table in phase.tables)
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


def _restore_optimizer(
    saved: Artefact, running: RunningPhase, setup: dict[str, Any], job: Job
) -> None:
    """`setup` is from `describe_optimizer`. The chief restores what is on the servers."""
    if saved.kind != "checkpoint":
        return
    phase = running.phase
    before, variables = saved.fields["optimizers"][phase.name], phase.model.optimizer.variables
    arrays = unpack(saved.read(f"{phase.name}.optimizer.npz"))
    # The heterogeneous workers open their tables only when they first train.
    tables = [] if running.remote_name else running.shared_tables()
    fits = before["kind"] == setup["kind"] and [*map(np.shape, arrays)] == [
        tuple(variable.shape) for variable in variables
    ]
    if not fits or any(_differs(saved, table) for table in tables):
        logger.warning(
            "The optimiser of '%s' is another than before, and starts afresh.", phase.name
        )
        return
    for variable, array in zip(variables, arrays, strict=True):
        if not is_rate(variable) or before["learning_rate"] == setup["learning_rate"]:
            variable.assign(array)
    if not job.is_chief:
        return
    placed = [table.placed for table in tables]
    for name in running.shared_among(saved.tables) if running.remote_name else ():
        settings = saved.table_folder(name).manifest().settings
        placed.append(connection_of(job.cluster).open(name, settings))
    for table in placed:
        loading.load(table, saved.table_folder(table.name), weights_only=False)


def _differs(saved: Artefact, table: Handle) -> bool:
    if table.placed.name not in saved.tables:
        return True
    settings = saved.table_folder(table.placed.name).manifest().settings
    return bool(settings.schema_difference(table.settings))
