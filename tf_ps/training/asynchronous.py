"""What an ordinary `fit` needs besides SharedOptimizer when several workers run it."""

from typing import Any

import keras

from tf_ps.cluster.job import current_job
from tf_ps.distribute.shared_optimizer import SharedOptimizer, shared_optimizer_of


def shared_if_needed(model: Any, optimizer: Any, name: str) -> Any:
    """Otherwise each worker would silently train a tower of its own against the shared tables."""
    job = current_job()
    trains_a_tower = job.role == ("heter" if job.heter_workers else "worker")
    if not trains_a_tower or (job.heter_workers or job.workers) == 1 or optimizer is None:
        return optimizer
    if isinstance(getattr(optimizer, "inner_optimizer", optimizer), SharedOptimizer):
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


class InStep(keras.callbacks.Callback):
    """Comes after the user's callbacks, so after whatever they restore or validate."""

    def on_train_begin(self, logs: Any = None) -> None:
        """Nobody pushes before the chief has restored its backup, which would refuse the push."""
        job, signal = current_job(), f"start of {self._optimizer.name}"
        if job._leads:
            job.announce(signal)
        else:
            job.wait_for(signal, sender=job._leader)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._optimizer.built:
            self._optimizer.resume()

    @property
    def _optimizer(self) -> SharedOptimizer:
        optimizer = shared_optimizer_of(self.model)
        assert optimizer
        return optimizer
