"""Training on a log whose size is known: with decay, and with rates that fall to zero."""

import math
from collections.abc import Sequence
from dataclasses import replace

import keras
import tensorflow as tf

from tf_ps.config.optimizers import Optimizer
from tf_ps.models.runs.building import STEPS_PER_CALL
from tf_ps.models.runs.click_model import ClickModel
from tf_ps.table.table import change_policy, handle_of, settings_of

# Of the vectors' decay. Without one of its own, the tower would grow to make up for theirs.
_WIDE_SHARE, _TOWER_SHARE = 1 / 10, 1 / 30
_MOST_IN_A_STEP = 0.2
# Vectors that decay must learn faster to hold their size.
_VECTOR_RATE_UNDER_DECAY = 3


def fit_annealed(
    trained: ClickModel,
    batches: tf.data.Dataset,
    steps_per_epoch: int,
    epochs: int,
    decay: float,
    seed: int,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> None:
    """An epoch at the first rates would multiply an unused vector by `exp(-decay)`.

    So a key's prior does not depend on the size of the log, as in a logistic regression with one
    `C`. Afterwards the model has its rates again, and no decay.
    """
    annealing = _Annealing(trained, steps_per_epoch, epochs, decay)
    try:
        trained.fit(batches, epochs, [annealing, *callbacks], seed)
    finally:
        annealing.undo()


class _Annealing(keras.callbacks.Callback):
    """Not schedules, which would count from the first day's start and be saved with the model."""

    def __init__(self, trained: ClickModel, steps: int, epochs: int, decay: float) -> None:
        super().__init__()
        self._trained, self._steps, self._total = trained, steps, steps * epochs
        self._per_step = -math.expm1(-min(decay / steps, _MOST_IN_A_STEP))
        self._rate = trained.learning_rate
        self._vector_factor = _VECTOR_RATE_UNDER_DECAY if decay else 1
        self._before = [(table, table.optimizer, table.wide_optimizer) for table in trained.tables]
        self._decay_the_tower(self._per_step * _TOWER_SHARE / self._rate if self._rate else 0)

    def _decay_the_tower(self, decay: float) -> None:
        model = self._trained.model
        model.optimizer.weight_decay, model.train_function = decay or None, None  # it is traced

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._first_step = epoch * self._steps

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        middle = (batch + min(batch + STEPS_PER_CALL, self._steps)) / 2
        share = max(0.0, 1 - (self._first_step + middle) / self._total)
        for table, vector, wide in self._before:
            now = replace(
                settings_of(table),
                optimizer=_at(vector, self._vector_factor, share, self._per_step),
                wide_optimizer=wide and _at(wide, 1, share, self._per_step * _WIDE_SHARE),
            )
            # Not the servers' policy, which would outlast a run that is killed.
            handle_of(table).use(now)
        self._trained.model.optimizer.learning_rate = self._rate * share

    def undo(self) -> None:
        self._trained.model.optimizer.learning_rate = self._rate
        self._decay_the_tower(0)
        for table, vector, wide in self._before:
            change_policy(table, optimizer=vector, wide_optimizer=wide)


def _at(optimizer: Optimizer, factor: float, share: float, decay: float) -> Optimizer:
    """With `share` of its first rate, `factor` times its own, at which a step takes off `decay`."""
    if callable(optimizer.learning_rate) or not optimizer.learning_rate:
        return optimizer
    rate = optimizer.learning_rate * factor
    return replace(
        optimizer, learning_rate=rate * share, dense_decay=decay / rate or optimizer.dense_decay
    )
