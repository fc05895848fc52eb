"""Puts a model's train function together from its pipeline, its strategy and its hooks."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import keras

from tf_ps.compat import private_api
from tf_ps.distribute.asynchronous.shared_optimizer import shared_optimizer_of
from tf_ps.graph.replicas import is_coordinated
from tf_ps.jobs.job import current_job
from tf_ps.layers.table_layer import dense_variables
from tf_ps.training.executors import replicas
from tf_ps.training.executors.coordinator import CoordinatedSteps
from tf_ps.training.executors.driver import Driver
from tf_ps.training.executors.local import Executor
from tf_ps.training.executors.remote import RemoteExecutor
from tf_ps.training.hooked_step import HookedFunction, at_the_loss
from tf_ps.training.hooks import Hook, Hooks
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.split import overrides
from tf_ps.training.step import TrainingStep

if TYPE_CHECKING:
    from tf_ps.training.model import Model


def make_train_function(model: "Model", hooks: Sequence[Hook] = ()) -> Any:
    """With a pipeline, a driver of three stages. Otherwise the step is one graph."""
    job, strategy, given = current_job(), model.distribute_strategy, Hooks(model, hooks)
    options, split = model._pipeline or (Pipeline() if job.heter_workers else None), model._split()
    if options and _can_be_staged(model, options) and split:
        step = TrainingStep(model, split, options, given)
        if job.heter_workers:
            return Driver(RemoteExecutor(step, job))
        return Driver(replicas.ReplicaExecutor(step) if model._has_strategy else Executor(step))

    if is_coordinated(strategy):
        make: Any = partial(CoordinatedSteps, model)
    else:
        make = partial(private_api.make_function, model)
    if not hooks:
        return make(model.train_step)
    if split and not overrides(model, "train_step"):
        whole: Any = TrainingStep(model, split, options or Pipeline(0), given)
    else:
        whole = at_the_loss(model, given)
    return HookedFunction(given, whole, make)


def check_heterogeneous(model: "Model") -> None:
    job = current_job()
    if model._has_strategy:
        raise ValueError("A heterogeneous worker takes the place of a tf.distribute strategy.")
    if job.heter_workers > job.workers:
        raise ValueError(
            f"Each heterogeneous worker needs a CPU worker to feed it, but the job has "
            f"{job.heter_workers} and {job.workers}."
        )
    if shared_optimizer_of(model) and not (job.role == "heter" and job.heter_workers > 1):
        raise ValueError(
            "Here SharedOptimizer is only for several heterogeneous workers, and not for the CPU "
            "workers. Give `compile` a Keras optimiser, which it shares where that is needed."
        )
    if obstacle := _obstacle_to_stages(model):
        raise ValueError(f"A heterogeneous worker needs the step in stages, but {obstacle}")


def _can_be_staged(model: "Model", options: Pipeline) -> bool:
    """Raises if more than the overlap would be lost."""
    if current_job().heter_workers:
        check_heterogeneous(model)
    if obstacle := _obstacle_to_stages(model):
        if not options._only_overlaps or hasattr(model, "tower_device"):
            raise ValueError(f"This pipeline needs the step in stages, but {obstacle}")
    elif (obstacle := _obstacle_of_strategy(model)) and options.after_step:
        raise ValueError(f"`after_step` needs the step in stages, but {obstacle}")
    if obstacle and options.depth:
        warnings.warn(
            f"The steps of this pipeline do not overlap, because {obstacle}", stacklevel=2
        )
    return not obstacle


def _obstacle_to_stages(model: "Model") -> str:
    for method in ("train_step", "call") if hasattr(model, "tower_device") else ("train_step",):
        if overrides(model, method):
            return (
                f"{type(model).__name__} has its own `{method}`. Move that code into its layers "
                "or `compute_loss`."
            )
    if model._split() is None:
        return (
            f"'{model.name}' has no split: not all of its lookups are known before the step. Make "
            "it a tf_ps.SplitModel or a functional model, or use tf_ps.data.prefetch_rows."
        )
    return "stages are traced, which `run_eagerly` forbids." if model.run_eagerly else ""


def _obstacle_of_strategy(model: "Model") -> str:
    split = model._split()
    assert split
    if is_coordinated(model.distribute_strategy):
        return "ParameterServerStrategy runs each step whole, in another process."
    weights = [w for layer in split.sparse_layers for w in dense_variables(layer, seeds=False)]
    if weights and model.distribute_strategy.num_replicas_in_sync > 1:
        return f"the replicas must update '{weights[0].path}' of the sparse part together."
    return ""


def has_hook(model: keras.Model, hook: Hook) -> bool:
    """Whether the model's present train function calls it."""
    return hook in getattr(getattr(model.train_function, "hooks", None), "all", ())
