"""Leaves slots, tables or layers out of the update."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from tf_ps.data.layout import listing
from tf_ps.layers.table_layer import table_layers
from tf_ps.ops import private_api
from tf_ps.ops.patching import Patch
from tf_ps.ops.slots import check_labels
from tf_ps.table.table import Table
from tf_ps.training.step_callback import StepCallback


class Freeze(StepCallback):
    """For the `fit` that it is given to, these are read as in serving, and neither learn nor count.

    Another model that shares them, or a later `fit`, still trains them.

    Args:
        slots: Numbers, as rows record them.
        tables: Tables, or their names.
        layers: Layers, or their names.
    """

    def __init__(
        self,
        *,
        slots: Sequence[int] = (),
        tables: Sequence[Table | str] = (),
        layers: Sequence[keras.Layer | str] = (),
    ) -> None:
        super().__init__()
        if not all(isinstance(each, list | tuple | range) for each in (slots, tables, layers)):
            raise TypeError("`slots`, `tables` and `layers` must be lists.")
        self.slots = frozenset(check_labels(slots) if slots else ())
        self.tables, self.layers = tuple(tables), tuple(layers)

    def _reaches_layers(self, model: keras.Model) -> bool:
        return bool(self.layers)

    def _changes(self, model: keras.Model) -> Callable[[], Iterator[Patch]]:
        lookups, every = table_layers(model), private_api.all_layers(model)
        chosen = _pick("layer", self.layers, [(layer, layer) for layer in every])
        chosen += _pick("table", self.tables, [(layer.table, layer) for layer in lookups])
        layers = {id(inner): inner for layer in chosen for inner in private_api.all_layers(layer)}
        known = {slot for layer in lookups for slot in layer.slot_labels or ()}
        if unknown := sorted(self.slots - known):
            raise ValueError(
                f"No layer has the slot {unknown[0]}; the model's are {sorted(known)}. A "
                "SparseEmbedding gets its numbers as `slots=`."
            )

        def frozen() -> Iterator[Patch]:
            yield from private_api.not_trainable(list(layers.values()))
            for layer in lookups if self.slots else ():
                yield layer, "frozen_slots", layer.frozen_slots | self.slots

        return frozen


def _pick(what: str, wanted: Sequence[Any], pairs: list[tuple[Any, keras.Layer]]) -> list[Any]:
    picked = []
    for each in wanted:
        found = [layer for owner, layer in pairs if owner is each or owner.name == each]
        if not found:
            names = listing(sorted({owner.name for owner, _ in pairs}))
            raise ValueError(f"The model has no {what} {each!r} to freeze. It has: {names}.")
        picked += found
    return picked
