"""What only one of a model's workers does."""

from typing import Any

import keras

from tf_ps.cluster.job import current_job
from tf_ps.ops.replicas import workers_of

_WRITE_FILES = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.TensorBoard,
)


def is_chief(model: Any) -> bool:
    workers = workers_of(model.distribute_strategy)
    job = current_job()
    return workers.rank == 0 if workers.size > 1 else job.is_chief or job.role == "evaluator"


def own_callbacks(model: Any, callbacks: Any) -> list[Any]:
    given = [callback for callback in keras.tree.flatten(callbacks or []) if callback is not None]
    return [each for each in given if is_chief(model) or not isinstance(each, _WRITE_FILES)]
