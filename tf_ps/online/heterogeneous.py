"""An online job's heterogeneous workers, which train each tower when the chief says so.

They keep nothing between two fits: each starts from the CPU workers' variables and gives them back.
Several keep their optimiser's state on the servers, where the chief saves and restores it.
"""

import datetime
import functools
import itertools
import json
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from tf_ps.distribute.asynchronous.shared_optimizer import shared_optimizer_of
from tf_ps.jobs.job import Job, is_leader, leader_of
from tf_ps.online.phase import Phase
from tf_ps.online.stopping import on_sigterm
from tf_ps.releases.schedule import Pass


@functools.cache
def _numbers(job: Job, name: str) -> Iterator[int]:
    return itertools.count()


def from_chief(job: Job, name: str, value: Any = None) -> Any:
    """A broadcast that also reaches the heterogeneous workers, and never holds the chief up."""
    key = f"{name} {next(_numbers(job, name))}"
    if job.is_chief:
        job.announce(key, json.dumps(value).encode())
    return json.loads(job.wait_for(key, sender=0, timeout=math.inf))


def shared_name(job: Job, phase: Phase) -> str | None:
    """That of the SharedOptimizer which the heterogeneous workers have for the phase, if any."""
    if job.heter_workers < 2:
        return None
    key = f"online optimizer of {phase.name}"
    if is_leader(job):
        shared = shared_optimizer_of(phase.model)
        if shared is None:
            raise ValueError(
                f"Each heterogeneous worker would train a tower of its own for '{phase.name}'. Use "
                "tf_ps.Model, and compile it after joining the job."
            )
        job.announce(key, shared.name.encode())
    return job.wait_for(key, sender=leader_of(job), timeout=math.inf).decode()


def order_fit(job: Job, phase: Phase) -> None:
    if job.heter_workers and job.is_chief:
        from_chief(job, "online order", phase.name)


def order_end(job: Job, at: Pass) -> None:
    if job.heter_workers and job.is_chief:
        from_chief(job, "online order", [at.day.isoformat(), at.number])


def serve(job: Job, phases: Sequence[Phase]) -> Pass:
    """Returns the point at which the CPU workers have stopped."""
    models = {phase.name: phase.model for phase in phases}
    with on_sigterm(threading.Event()):  # they need it to finish their pass
        for phase in phases:
            shared_name(job, phase)
        while isinstance(order := from_chief(job, "online order"), str):
            models[order].fit()
    return Pass(datetime.date.fromisoformat(order[0]), order[1])
