"""What only one of a model's workers does."""

import logging
import os
from collections.abc import Iterable

import keras

from tf_ps.distribute.asynchronous.shared_optimizer import shared_optimizer_of
from tf_ps.graph.replicas import workers_of
from tf_ps.jobs.job import current_job

logger = logging.getLogger("tf_ps")

_WRITE_FILES = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.TensorBoard,
)


def is_chief(model: keras.Model) -> bool:
    workers = workers_of(model.distribute_strategy)
    job = current_job()
    return workers.rank == 0 if workers.size > 1 else job.is_chief or job.role == "evaluator"


def gets_ready_to_save(model: keras.Model, path: str | os.PathLike[str]) -> bool:
    """False if that is another process's job."""
    if not is_chief(model):
        logger.info("Leaving it to the chief to save %s.", path)
        return False
    if (optimizer := shared_optimizer_of(model)) is not None and optimizer.built:
        optimizer.pull()
    return True


def own_callbacks(
    model: keras.Model, callbacks: Iterable[keras.callbacks.Callback] | None
) -> list[keras.callbacks.Callback]:
    given = [callback for callback in keras.tree.flatten(callbacks or []) if callback is not None]
    return [each for each in given if is_chief(model) or not isinstance(each, _WRITE_FILES)]
