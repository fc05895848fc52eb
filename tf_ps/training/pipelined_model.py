"""The part of tf_ps.Model that puts a pipeline behind `fit`."""

import functools
import inspect
import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_ps.cluster.job import current_job
from tf_ps.distribute.shared_optimizer import shared_optimizer_of
from tf_ps.training import halves
from tf_ps.training.cut_steps import CutSteps
from tf_ps.training.heter_worker import serve
from tf_ps.training.many_workers import ManyWorkers
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.prefetched_steps import PrefetchedSteps
from tf_ps.training.remote_steps import RemoteSteps
from tf_ps.training.staged_steps import StagedSteps


class PipelinedModel(ManyWorkers):
    _pipeline: Pipeline | None = None
    _staged: StagedSteps | None = None
    train_function: Any

    @property
    def pipeline(self) -> Pipeline | None:
        """Set it at any time between fits. It is not saved with the model."""
        return self.__dict__.get("pipeline", self._pipeline)

    @pipeline.setter
    def pipeline(self, value: Any) -> None:
        is_subclass = not type(self).__module__.startswith("tf_ps.")
        if is_subclass and not isinstance(value, Pipeline | None):
            self.__dict__["pipeline"] = value  # its own attribute, such as a keras.layers.Pipeline
        else:
            self.__dict__.pop("pipeline", None)
            self._use_pipeline(value)

    def _use_pipeline(self, options: Pipeline | None) -> None:
        if options is not None and not isinstance(options, Pipeline):
            raise TypeError(f"`pipeline` must be a tf_ps.Pipeline or None, but is {options!r}.")
        if options and not options._only_overlaps and not halves.has_cut(self):
            raise ValueError(
                "Only `depth` applies to a model without a cut. Make it a tf_ps.SplitModel."
            )
        if options != self._pipeline:
            self._pipeline, self.train_function = options, None

    def make_train_function(self, force: bool = False) -> Any:
        if self.train_function is not None and not force:
            return self.train_function
        super().make_train_function(force=True)
        options = self._pipeline or (Pipeline() if current_job().heter_workers else None)
        if "train_step" in vars(self):  # a callback makes a train function of its own
            _check_can_go_without(options)
            return self.train_function
        self._staged = _staged_steps(self, options) if options else None
        if self._staged:
            self.train_function = self._staged
        return self.train_function

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        job = current_job()
        if not self.compiled or not (self._pipeline or job.heter_workers):
            return super().fit(*args, **kwargs)
        if job.role == "heter":
            _check_can_run(self)
            return serve(self, self._pipeline or Pipeline(), job)
        self.make_train_function()
        assert self._staged
        given = inspect.signature(keras.Model.fit).bind(self, *args, **kwargs).arguments
        del given["self"]
        follower, callbacks = _Follower(self._staged), given.get("callbacks")
        if isinstance(callbacks, keras.callbacks.CallbackList):
            raise TypeError("With a pipeline, `callbacks` must be a plain list.")
        given["callbacks"] = [follower, *keras.tree.flatten(callbacks or [])]
        with self._staged.fitting():
            return super().fit(**given)

    def get_metrics_result(self) -> Any:
        if self._staged:
            self._staged.settle()
        return super().get_metrics_result()

    def reset_metrics(self) -> None:
        if self._staged:
            self._staged.settle()
        super().reset_metrics()

    def _before(self, writing: bool = False) -> None:
        """A callback may use the model while steps are still under way."""
        if self._staged:
            (
                self._staged.before_writing_weights
                if writing
                else self._staged.before_reading_weights
            )()

    def make_test_function(self, force: bool = False) -> Any:
        self._before()
        return super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> Any:
        self._before()
        return super().make_predict_function(force)

    def get_weights(self) -> Any:
        self._before()
        return super().get_weights()

    def set_weights(self, weights: Any) -> None:
        self._before(writing=True)
        super().set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        self._before()
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self._before(writing=True)
        super().load_own_variables(store)


class _Follower(keras.callbacks.Callback):
    """The first callback, so that the others find nothing under way."""

    def __init__(self, steps: StagedSteps) -> None:
        super().__init__()
        self._steps = steps

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps.begin_epoch(self.params.get("steps"))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._steps.end_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        self._steps.end_fit()


def _staged_steps(model: keras.Model, options: Pipeline) -> StagedSteps:
    job = current_job()
    _check_can_run(model)
    if job.heter_workers:
        return RemoteSteps(model, options, job)
    if halves.has_cut(model):
        return CutSteps(model, options)
    return PrefetchedSteps(model, options, model.train_function)


def _check_can_run(model: keras.Model) -> None:
    job = current_job()
    if model._has_strategy or tf.distribute.has_strategy():
        raise ValueError(
            "Neither a pipeline nor a heterogeneous worker can run under a tf.distribute strategy. "
            "Use asynchronous workers, or tf_ps.data.prefetch_rows."
        )
    if job.heter_workers > job.workers:
        raise ValueError(
            f"Each heterogeneous worker needs a CPU worker to feed it, but the job has "
            f"{job.heter_workers} and {job.workers}."
        )
    shares = job.role == "heter" and job.heter_workers > 1
    if job.heter_workers and not shares and shared_optimizer_of(model):
        raise ValueError(
            "Here SharedOptimizer is only for several heterogeneous workers, and not for the CPU "
            "workers. Give `compile` a Keras optimiser, which it shares where that is needed."
        )
    if job.heter_workers or halves.has_cut(model):
        _check_has_plain_cut(model)


def _check_has_plain_cut(model: keras.Model) -> None:
    if not halves.has_cut(model):
        raise ValueError("A heterogeneous worker runs a tower. Make the model a tf_ps.SplitModel.")
    for method in ("train_step", "call"):
        if halves.overrides(model, method):
            raise ValueError(
                f"{type(model).__name__} has its own `{method}`, which a pipeline cannot take "
                "apart. Move that code into `embed`, `tower` or `compute_loss`."
            )
    if model.run_eagerly:
        raise ValueError("A pipeline traces its stages, so it cannot be had with `run_eagerly`.")


def _check_can_go_without(options: Pipeline | None) -> None:
    cause = "A callback that takes part in the step needs all of it in one graph"
    if options and (current_job().heter_workers or not options._only_overlaps):
        raise ValueError(f"{cause}. Leave it out, or the pipeline and any heterogeneous worker.")
    if options and options.depth:
        warnings.warn(f"{cause}, so the steps of this fit do not overlap.", stacklevel=2)
