"""Decayed sums that layers keep, such as a normalisation's, under every distribution mode."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.graph import replicas
from tf_ps.jobs.job import current_job


@dataclass
class Statistic:
    decay: float
    shared_in: Any = None  # among asynchronous workers, the dense table that holds it


class Increment(NamedTuple):
    variable: keras.Variable
    value: tf.Tensor
    decay: float


def declare(variable: keras.Variable, decay: float) -> None:
    """Call it when the variable is made, so that workers share it before their first step."""
    variable.tf_ps_statistic = Statistic(decay)


def declaration_of(variable: keras.Variable) -> Statistic | None:
    return getattr(variable, "tf_ps_statistic", None)


def apply(increments: Sequence[Increment]) -> None:
    by_table: dict[Any, list[Increment]] = {}
    for each in increments:
        declared = declaration_of(each.variable)
        by_table.setdefault(declared and declared.shared_in, []).append(each)
    local = by_table.pop(None, [])
    for table, shared in by_table.items():
        table.push([each.variable for each in shared], [each.value for each in shared])
        table.pull()
    if not local:
        return
    job = current_job()
    if job.workers > 1 and not job.heter_workers and not tf.distribute.has_strategy():
        warnings.warn(
            f"Each worker keeps a '{local[0].variable.path}' of its own. To share it, train with "
            "tf_ps.Model.",
            stacklevel=2,
        )
    for (variable, _, decay), total in zip(
        local, replicas.summed([e.value for e in local]), strict=True
    ):
        # An addition, because under ParameterServerStrategy other workers write meanwhile.
        change = total + tf.convert_to_tensor(variable) * tf.constant(decay - 1, total.dtype)
        variable.value.assign_add(change)
