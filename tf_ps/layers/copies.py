"""Names for the tables of a model's clone. On servers the old names would mean the old rows."""

import logging
import secrets
from collections import Counter
from contextlib import suppress

import tensorflow as tf

from tf_ps.client.cluster import Cluster
from tf_ps.compat import private_api
from tf_ps.errors import TableError
from tf_ps.graph.replicas import workers_of
from tf_ps.jobs.job import Job, current_job
from tf_ps.table.table import Table

logger = logging.getLogger("tf_ps")

_known: set[str] = set()  # the ids in the configs that this process has written or read
_made: Counter[str] = Counter()  # the copies of each name


def note(config_id: str) -> None:
    _known.add(config_id)


def is_copy(config_id: str) -> bool:
    """Whether what is now made from this config is a second one, and gets no saved weights."""
    return config_id in _known and not private_api.is_opening_a_file()


def is_making_a_clone() -> bool:
    """Whether the model that is being made has had a table renamed."""
    return bool((private_api.notes_of_model_being_made() or {}).get("names"))


def name_for_copy(name: str, cluster: Cluster, always: bool = False) -> str:
    """The same throughout one clone, and on all workers that make their clones in one order.

    Unless `always`, a name that the servers do not have yet can stay.
    """
    notes = private_api.notes_of_model_being_made()
    names = {} if notes is None else notes.setdefault("names", {})
    if name not in names:
        names[name] = _new_name(name, cluster, always)
        if names[name] != name:
            logger.warning(
                "The clone of table '%s' is '%s'. It stays on the servers until it is dropped.",
                name,
                names[name],
            )
    return names[name]


def _new_name(name: str, cluster: Cluster, always: bool) -> str:
    _made[name] += 1
    stem, job = f"{name[:64]}.clone{_made[name]}", current_job()
    own = f"{stem}-{secrets.token_hex(4)}"
    if job.workers + job.heter_workers > 1 and job.role != "evaluator":
        return _agree(job, f"the chief's {stem}", own)
    workers = workers_of(tf.distribute.get_strategy())
    if workers.size == 1:
        return own if always or name in cluster.tables() else name
    # Without a job, all that the workers have in common is their addresses.
    shared = f"{stem}-{workers.group % 2**32:08x}"
    exists = not workers.rank and shared in cluster.tables()
    if exists and len(Table.attach(shared, read_only=True, cluster=cluster)):
        raise TableError(
            f"The clone of table '{name}' would train the rows that an earlier run left in "
            f"'{shared}'. Remove them with `tf-ps tables drop`."
        )
    return shared


def _agree(job: Job, signal: str, proposal: str) -> str:
    if job.is_chief:
        with suppress(TableError):  # a chief that has rejoined finds its predecessor's
            proposal = job.wait_for(signal, timeout=0).decode()
        job.announce(signal, proposal.encode())
    return job.wait_for(signal, sender=0).decode()
