"""What an ordinary `fit` needs besides SharedOptimizer when several workers run it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import keras

from tf_ps.compat import private_api
from tf_ps.distribute.asynchronous.shared_optimizer import (
    SharedOptimizer,
    has_weights_to_fetch,
    shared_optimizer_of,
    shared_state_of,
)
from tf_ps.jobs.job import current_job, is_leader, joins_others, leader_of
from tf_ps.ops.step.optimizers import unwrapped


def shared_if_needed(
    model: keras.Model, optimizer: str | keras.optimizers.Optimizer, name: str
) -> str | keras.optimizers.Optimizer:
    """Otherwise each worker would silently train a tower of its own against the shared tables."""
    job = current_job()
    trains_a_tower = job.role == ("heter" if job.heter_workers else "worker")
    if not trains_a_tower or (job.heter_workers or job.workers) == 1 or optimizer is None:
        return optimizer
    if isinstance(unwrapped(optimizer), SharedOptimizer):
        return optimizer
    try:
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            is_config = isinstance(optimizer, dict)
            return SharedOptimizer(
                keras.optimizers.get(optimizer) if is_config else optimizer, name=name
            )
        return keras.optimizers.LossScaleOptimizer(
            SharedOptimizer(optimizer.inner_optimizer, name=name),
            optimizer.initial_scale,
            optimizer.dynamic_growth_steps,
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"With several workers and no strategy, the servers update the weights of "
            f"'{model.name}'. {error}"
        ) from None


def fetch_weights(model: keras.Model) -> None:
    if (optimizer := shared_optimizer_of(model)) is not None and optimizer.built:
        optimizer.pause()


def attach_to_weights(model: keras.Model) -> None:
    """A worker that scores before it has trained would do so with a tower of random weights."""
    optimizer = shared_optimizer_of(model)
    if optimizer is None or optimizer.built or not has_weights_to_fetch(optimizer):
        return
    if not model.built:
        raise ValueError(
            f"The tower of '{model.name}' is on the servers, and this worker has no weights yet "
            "to fetch it into. Call the model on a batch first."
        )
    model.optimizer.build(model.trainable_variables)
    optimizer.pause()


def share_weights(model: keras.Model) -> None:
    """Those that were just set or loaded."""
    if (optimizer := shared_optimizer_of(model)) is None:
        return
    shared_state_of(optimizer).starts_from_own_values, job = True, current_job()
    if optimizer.built:
        optimizer.overwrite() if is_leader(job) and not joins_others(job) else optimizer.pull()


def in_step(callbacks: list[keras.callbacks.Callback]) -> list[keras.callbacks.Callback]:
    """The user's callbacks, between those that a worker with a SharedOptimizer needs."""
    rewinds = any(getattr(callback, "restore_best_weights", False) for callback in callbacks)
    return [*([_EndTogether()] if rewinds else []), *callbacks, _InStep()]


@contextmanager
def listed(
    into: keras.callbacks.CallbackList,
    callbacks: list[keras.callbacks.Callback],
    model: keras.Model,
) -> Iterator[None]:
    """For one `fit`, a user's own CallbackList has those that `in_step` has added."""
    before, into.callbacks = into.callbacks, callbacks
    for callback in callbacks:
        if callback not in before:
            callback.set_model(model)
    try:
        yield
    finally:
        into.callbacks = before


class _EndTogether(keras.callbacks.Callback):
    """The chief's return to its best weights would fail the pushes of those that still train."""

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        current_job().barrier("restore_best_weights", timeout=math.inf, survivors=True)


class _InStep(keras.callbacks.Callback):
    """Comes after the user's callbacks, so after whatever they restore or validate."""

    _resumed = False

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        """Nobody pushes before the chief has restored its backup, which would refuse the push."""
        job, signal = current_job(), f"start of {self._optimizer.name}"
        shares = shared_state_of(self._optimizer)
        if is_leader(job):
            self._build()
            # A chief that rejoins has rewound nothing, so its epoch says nothing of the others'.
            epoch = 0 if job.rejoined else private_api.restored_epoch(self.model) or 0
            job.announce(signal, b"%d" % epoch)
        else:
            epoch = int(job.wait_for(signal, sender=leader_of(job)))
            self._build()
            if epoch and not shares.has_begun_a_fit:  # the backup has the earlier epochs of all
                self._resumed = True
                private_api.resume_at(self.model, epoch)
        shares.has_begun_a_fit = True

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        if self._optimizer.built:
            self._optimizer.resume()

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        if self._resumed:
            private_api.resume_at(self.model, None)

    def _build(self) -> None:
        """Not left to the first step, which a worker with no data never takes."""
        if not self.model.optimizer.built and self.model.trainable_variables:
            self.model.optimizer.build(self.model.trainable_variables)

    @property
    def _optimizer(self) -> SharedOptimizer:
        optimizer = shared_optimizer_of(self.model)
        assert optimizer
        return optimizer
