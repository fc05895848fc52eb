"""Leaves slots, tables or layers out of the update."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from tf_ps.callbacks.step_callback import StepCallback
from tf_ps.compat import private_api
from tf_ps.data.layout import listing
from tf_ps.layers.feature import labels_of
from tf_ps.layers.table_layer import features_of, table_layers, tables_of
from tf_ps.ops.slots import check_labels
from tf_ps.table.table import Table, settings_of
from tf_ps.training.hooks import Frozen


class Freeze(StepCallback):
    """Keeps slots, tables or layers from learning and counting, for the `fit` that it is given to.

    They are read as in serving. Another model that shares them, or a later `fit`, still trains
    them.

    Args:
        slots: Numbers, as rows record them.
        tables: Tables, or their names.
        layers: Layers, or their names.

    Raises:
        TypeError: An argument is not a list.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> freeze = tf_ps.callbacks.Freeze(slots=[0])
        >>> history = model.fit(ids, labels, verbose=0, callbacks=[freeze])
        >>> table.rows()["key"].to_pylist()
        [9]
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

    def _frozen(self, model: keras.Model) -> Frozen:
        known = {slot for feature in features_of(model) for slot in labels_of(feature) or ()}
        if unknown := sorted(self.slots - known):
            raise ValueError(
                f"No layer has the slot {unknown[0]}; the model's are {sorted(known)}. A "
                "SparseEmbedding gets its numbers as `slots=`."
            )
        layers = _pick("layer", self.layers, private_api.all_layers(model))
        tables = _pick("table", self.tables, tables_of(model))
        self._warn_of_decay(model, layers, tables)
        return Frozen(layers, tables, self.slots)

    def _warn_of_decay(
        self, model: keras.Model, layers: Sequence[keras.Layer], tables: Sequence[Table]
    ) -> None:
        frozen = {id(inner) for layer in layers for inner in table_layers(layer)}
        held, trained = set[Table](), set[Table]()
        for layer in table_layers(model):
            for feature in features_of(layer):
                (held if id(layer) in frozen else trained).add(feature.table)
                if not self.slots.isdisjoint(labels_of(feature) or ()):
                    held.add(feature.table)
        for table in (held & trained).difference(tables):
            if settings_of(table).has_dense_decay:
                warnings.warn(
                    f"Table '{table.name}' has `dense_decay`, which also shrinks the rows of its "
                    "frozen slots and layers. Freeze the whole table, or give them their own.",
                    stacklevel=2,
                )


def _pick(what: str, wanted: Sequence[Any], present: Sequence[Any]) -> list[Any]:
    picked = []
    for each in wanted:
        found = [one for one in present if one is each or one.name == each]
        if not found:
            names = listing(sorted({one.name for one in present}))
            raise ValueError(f"The model has no {what} {each!r} to freeze. It has: {names}.")
        picked += found
    return picked
