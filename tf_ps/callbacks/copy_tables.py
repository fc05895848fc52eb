"""Copies tables and weights during training."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.callbacks.step_callback import StepCallback
from tf_ps.callbacks.step_outputs import send_to_python
from tf_ps.config.checks import integer
from tf_ps.jobs.job import current_job
from tf_ps.layers.table_layer import dense_variables, tables_of
from tf_ps.table.dense import DenseTable
from tf_ps.table.table import Table, placed_of
from tf_ps.training.executors.driver import settle
from tf_ps.training.hooks import Frozen


class CopyTables(StepCallback):
    """Copies tables or weights before the first step, at intervals, and after the last step.

    Args:
        pairs: `(source, destination)`: two Tables, DenseTables, layers or variables.
        every: The steps between two copies.
        touched_only: Of a Table, copies only the keys that this process has trained since the last
            copy. Otherwise the chief copies all rows.

    Raises:
        TypeError: A pair is not two things of one of those kinds.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> backup = tf_ps.Table("backup", dim=4, wide=True)
        >>> copying = tf_ps.callbacks.CopyTables([(table, backup)])
        >>> history = model.fit(ids, labels, verbose=0, callbacks=[copying])
        >>> len(backup)
        3
    """

    def __init__(
        self, pairs: Sequence[tuple[Any, Any]], every: int = 100, *, touched_only: bool = True
    ) -> None:
        super().__init__()
        self.pairs = [_checked(*pair) for pair in pairs if pair[0] is not pair[1]]
        self.every, self.touched_only = integer("every", every, 1, 2**62), touched_only
        sources = [source for source, _ in self.pairs if isinstance(source, Table) and touched_only]
        self._touched: dict[int, list[NDArray[np.int64]]] = {
            placed_of(source).id: [] for source in sources
        }
        self._steps = self._steps_before = self._next = 0

    @property
    def _calls_python(self) -> bool:  # type: ignore[override]
        return bool(self._touched)

    def _frozen(self, model: keras.Model) -> Frozen:
        """Nothing. But the model's layers are known by now."""
        if not {placed_of(table).id for table in tables_of(model)}.issuperset(self._touched):
            raise ValueError(
                "A table to copy is not in this model, so no key of it is ever touched. Pass "
                "touched_only=False."
            )
        return Frozen()

    def _observe_keys(self, table: Table, keys: tf.Tensor) -> None:
        if placed_of(table).id in self._touched:
            send_to_python(keys, self._touched[placed_of(table).id].append)

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        super().on_train_begin()
        self._steps = self._next = 0

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._steps_before = self._steps

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        if (step := self._steps_before + batch) >= self._next:
            self._next = step - step % self.every + self.every
            self._copy()
        super().on_train_batch_begin(batch)

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._steps = self._steps_before + batch + 1

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        self._copy()

    def _copy(self) -> None:
        has_weights = any(isinstance(one, keras.Layer | keras.Variable) for one, _ in self.pairs)
        settle(self.model, weights=has_weights)
        for source, destination in self.pairs:
            if isinstance(source, Table) and self.touched_only:
                if keys := self._touched[placed_of(source).id]:
                    source.copy_to(destination, np.concatenate(keys))
            elif not isinstance(source, Table | DenseTable):
                _copy_weights(source, destination)
            elif current_job().is_chief:
                source.copy_to(destination)
        for keys in self._touched.values():
            keys.clear()


def _checked(source: Any, destination: Any) -> tuple[Any, Any]:
    kinds = (Table, DenseTable, keras.Layer, keras.Variable)
    if not any(isinstance(source, kind) and isinstance(destination, kind) for kind in kinds):
        raise TypeError(
            "A pair must be two Tables, DenseTables, layers or variables, but is "
            f"({source!r}, {destination!r})."
        )
    if isinstance(source, Table):
        source.copy_to(destination, np.zeros(0, np.uint64))  # raises now if they do not fit
    return source, destination


def _copy_weights(source: keras.Layer, destination: keras.Layer) -> None:
    if not getattr(source, "built", True):
        return  # before the first step
    given, targets = (
        dense_variables(each, seeds=False) if isinstance(each, keras.Layer) else [each]
        for each in (source, destination)
    )
    shapes = [[tuple(weight.shape) for weight in weights] for weights in (given, targets)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"'{source.name}' has weights of the shapes {shapes[0]}, and cannot be copied to "
            f"'{destination.name}' with {shapes[1]}. Is that one built?"
        )
    for weight, target in zip(given, targets, strict=True):
        target.assign(weight.value)
