"""One of the models that an online job trains on each pass."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tf_ps.compat import private_api
from tf_ps.config.checks import integer
from tf_ps.data.layout import Layout
from tf_ps.layers.data_norm import DataNorm
from tf_ps.layers.table_layer import dense_variables, tables_of
from tf_ps.models.slot_features import SlotFeatures
from tf_ps.online.slot_change import Columns
from tf_ps.releases.artefact import Draft, pack
from tf_ps.table.table import Table

logger = logging.getLogger("tf_ps")


class Phase:
    """One of the models that train on each pass of an online job.

    Args:
        name: Letters, digits, '_' and '-'. A checkpoint's weights are found by it.
        model: Compiled. It takes the batches of `data.read`, and its output ends with a column for
            each label. Phases share a table, or any layer, by using the same object.
        data: Which of the job's sources it reads, if there are several.
        batch_size: For each worker.
        update_tables: Whether it trains and counts its tables' rows; or the names of those it does.
        publish: Whether bases and deltas carry its network, and its tables.
        callbacks: For each pass's `fit`.
        slots: The first layer's input has a block of one width for each of these, which lets a
            restart change them. By default the layout's.
        dense: After those blocks, it has a column for each of these.
        slot_layers: The layers whose weights have a row for each of those columns. By default the
            first Dense and each DataNorm before it.

    Raises:
        ValueError: The name is not allowed, or the model is not compiled.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> [table.name for table in tf_ps.online.Phase("ranker", model).tables]
        ['ads']
    """

    def __init__(
        self,
        name: str,
        model: keras.Model,
        *,
        data: str | None = None,
        batch_size: int = 256,
        update_tables: bool | Sequence[str] = True,
        publish: bool = True,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        slots: Sequence[str] | None = None,
        dense: Sequence[str] = (),
        slot_layers: Sequence[keras.Layer] | None = None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,63}", name):
            raise ValueError(
                f"A phase's name is up to 64 letters, digits, '_' or '-', not {name!r}."
            )
        if not isinstance(model, keras.Model) or getattr(model, "optimizer", None) is None:
            raise ValueError(f"The phase '{name}' needs a compiled Keras model, but has {model!r}.")
        if (
            isinstance(update_tables, str)
            or isinstance(slots, str)
            or (slots is not None and not slots)
        ):
            raise ValueError("`update_tables` and `slots` take lists of names.")
        self.name, self.model, self.data, self.publish = name, model, data, publish
        self.batch_size = integer("batch_size", batch_size, 1, 2**31)
        self.update_tables, self.callbacks = update_tables, list(callbacks)
        self._stated = None if slots is None else Columns([*slots], [*dense])
        self._slot_layers = slot_layers

    @property
    def tables(self) -> list[Table]:
        """The tables of its model."""
        return tables_of(self.model)

    def _updated(self) -> list[Table]:
        names = self.update_tables
        if isinstance(names, bool):
            return self.tables if names else []
        if unknown := set(names) - {table.name for table in self.tables}:
            raise ValueError(f"The phase '{self.name}' has no table '{min(unknown)}' to update.")
        return [table for table in self.tables if table.name in names]

    def _describe(self, layout: Layout) -> None:
        """Once the model is built."""
        layers = private_api.all_layers(self.model)
        features = next((each for each in layers if isinstance(each, SlotFeatures)), None)
        numbers = layout.dense + layout.floats
        found = (features.slots, features.dense) if features else (layout.slots, numbers)
        self._columns = self._stated or Columns(*map(list, found))
        by_slot = self._by_slot()
        self._description = {
            "phase": self.name,
            "layout": json.loads(layout.to_json()),
            "slots": self._columns.slots,
            "dense": self._columns.dense,
            "weights": [
                {"path": v.path, "shape": list(v.shape), "by_slot": id(v) in by_slot}
                for v in dense_variables(self.model)
            ],
            "keras": self._config() if self.publish else None,
        }

    def _by_slot(self) -> dict[int, bool]:
        """The variables with a row for each column, and whether each is a kernel."""
        layers = self._slot_layers
        if layers is None:
            layers = []
            for layer in private_api.layers_in_order(self.model):
                layers += [layer] * isinstance(layer, DataNorm | keras.layers.Dense)
                if isinstance(layer, keras.layers.Dense):
                    break
        kernels = {id(layer.kernel): True for layer in layers if hasattr(layer, "kernel")}
        others = [layer for layer in layers if not hasattr(layer, "kernel")]
        return kernels | {id(weight): False for layer in others for weight in layer.weights}

    def _config(self) -> Any:
        try:
            config = keras.saving.serialize_keras_object(self.model)
            # Serving needs no optimiser, and a shared one would make its tables there.
            return json.loads(json.dumps({**config, "compile_config": None}))
        except (NotImplementedError, TypeError, ValueError) as error:
            logger.warning(
                "Keras cannot describe the network of '%s', so serving must build it: %s",
                self.name,
                str(error).strip().partition("\n")[0],
            )
            return None

    def _add_network(self, draft: Draft) -> None:
        variables = dense_variables(self.model)
        arrays = [variable.numpy() for variable in variables]
        for variable, array in zip(variables, arrays, strict=True):
            if not np.isfinite(array).all():
                raise FloatingPointError(
                    f"The weight '{variable.path}' of '{self.name}' holds NaN or Inf, so it is not "
                    "saved. Lower the learning rate or mend the data, and start the job again."
                )
        draft.add(f"{self.name}.json", json.dumps(self._description).encode())
        draft.add(f"{self.name}.npz", pack(arrays))


def daily_shifts(phases: Sequence[Phase], stated: float | None) -> list[tuple[DataNorm, float]]:
    """The DataNorms to shift after a shrink, and by what. Each once, however many share it."""
    shifts = {}
    for phase in phases:
        decays = {table.retention.decay for table in phase.tables} if stated is None else {stated}
        for layer in private_api.all_layers(phase.model):
            if not (isinstance(layer, DataNorm) and layer.slot_dim and decays):
                continue
            if len(decays) > 1 or not min(decays):
                raise ValueError(
                    f"The tables of '{phase.name}' decay by {sorted(decays)}. Say by how much to "
                    f"shift '{layer.name}' each day, as `statistics_decay`."
                )
            shifts[id(layer)] = layer, min(decays)
    return list(shifts.values())
