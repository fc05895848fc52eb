"""What every layer over a table has in common."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_ps.layers import rate_callbacks, table_config
from tf_ps.layers.table_state import TableState
from tf_ps.ops import frozen, private_api, slots, step_context
from tf_ps.ops.ids import as_ids
from tf_ps.ops.library import check_backend
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.pulling import Pulled, pull
from tf_ps.ops.training_pull import attach_gradient
from tf_ps.table.table import Table


class TableLayer(keras.Layer):
    def __init__(self, table: Table, cvm: bool, loss_reduction: str, **kwargs: Any) -> None:
        check_backend()
        # Without autocast, ids that arrive as floats are seen, and per-id weights stay float32.
        super().__init__(**{**kwargs, "autocast": False})
        if not isinstance(table, Table):
            raise TypeError(f"`table` must be a tf_ps.Table, but is {table!r}.")
        if loss_reduction not in ("mean", "sum"):
            raise ValueError(f'`loss_reduction` must be "mean" or "sum", not {loss_reduction!r}.')
        table_config.check_not_the_originals(table)
        self.table, self.cvm, self.loss_reduction = table, cvm, loss_reduction
        # The slot of all ids, or of each place along axis 1.
        self.slot_labels: Sequence[int] | None = None
        self.frozen_slots: frozenset[int] = frozenset()
        self.supports_jit = False
        self.table_state = TableState.of(table)
        # Keras differentiates only towards weights, and the rows are not among them.
        with on_cpu():  # read from a GPU, it would make each pull wait for the tower
            self.anchor = self.add_weight(
                name="anchor",
                shape=(),
                initializer="zeros",
                dtype="float32",
                autocast=False,
                trainable=not table.read_only,
            )

    def build(self, ids_shape: Any = None) -> None:
        """There is nothing to size."""

    def count_params(self) -> int:
        """The weights that the table has now, which `summary` shows. Keras' totals lack them."""
        return len(self.table) * (self.table.dim + self.table.wide)

    def _pull(self, ids: Any, training: bool | None) -> Pulled:
        if private_api.trace() is not None and private_api.in_vectorized_map():
            raise ValueError(
                f"Layer '{self.name}' cannot run in vectorized_map, as TimeDistributed has it do "
                "for sequences of unknown length. Call it directly: it takes ids of any rank."
            )
        if frozen.is_frozen(self.table):
            return frozen.pull(self.table, ids)
        # None is what `fit` leaves when a model's own `call` has no `training` argument.
        if training is False or not self.trainable or self.table.read_only:
            return pull(self.table, ids, training=False, counts=self.cvm)
        training = bool(training) or step_context.current() is not None
        labels = self.slot_labels
        if labels is None or self.frozen_slots.isdisjoint(labels):
            return self._train(pull(self.table, ids, training=training, counts=self.cvm), labels)
        is_frozen = [label in self.frozen_slots for label in labels]
        learning, fixed = slots.pull_apart(self.table, as_ids(ids), is_frozen, training, self.cvm)
        return slots.join(self._train(learning, labels), fixed)

    def _train(self, pulled: Pulled, labels: Sequence[int] | None) -> Pulled:
        rate_callbacks.watch(private_api.outermost_layer(), self.table)
        return attach_gradient(
            pulled,
            self.anchor,
            needs_clicks=self.cvm or self.table._settings.needs_clicks,
            loss_is_mean=self.loss_reduction == "mean",
            may_be_scaled=self.compute_dtype == "float16",
            add_loss=self.add_loss,
            slots=() if labels is None else slots.of_keys(pulled, labels),
        )


def table_layers(model: keras.Layer) -> list[TableLayer]:
    return [layer for layer in private_api.all_layers(model) if isinstance(layer, TableLayer)]


def dense_variables(model: keras.Layer, seeds: bool = True) -> list[Any]:
    """Weights and random seeds in a fixed order, without those that only stand for a table."""
    layers = table_layers(model)
    stand_ins = {id(each) for one in layers for each in (one.anchor, one.table_state.stand_in)}
    wanted = {id(each) for each in (model.variables if seeds else model.weights)} - stand_ins
    return [each for each in model.variables if id(each) in wanted]
