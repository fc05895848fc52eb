"""Wide&deep together with the layout of its click logs: what `tf-ps train` makes and saves."""

import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.config.snapshots import Snapshots
from tf_ps.data import Layout, NumericFeatures
from tf_ps.errors import TableError
from tf_ps.metrics.validation_scores import ValidationScores
from tf_ps.models.wide_deep import WideDeep
from tf_ps.serving.exporting import export
from tf_ps.storage.folder import Folder
from tf_ps.storage.replacing import check_writable
from tf_ps.table import snapshots
from tf_ps.table.table import Table
from tf_ps.training.asynchronous import fetch_weights, shared_if_needed
from tf_ps.training.model import has_strategy

_MODEL, _LAYOUT, _TABLES = "model.keras", "layout.json", "tables"
_STEPS_PER_CALL = 16
_REFERENCE_BYTES = 1 << 16  # more than a path takes


@dataclass(frozen=True)
class ClickModel:
    layout: Layout
    model: WideDeep

    @classmethod
    def build(
        cls,
        layout: Layout,
        table: Table,
        tower: Sequence[int],
        learning_rate: float,
        **options: Any,
    ) -> "ClickModel":
        numbers = layout.dense + layout.floats
        features = NumericFeatures(numbers) if numbers else None
        model = WideDeep(table, tower=tower, features=features, name="wide_deep", **options)
        optimizer = keras.optimizers.Adam(learning_rate)
        if not tf.distribute.has_strategy():  # named after the table, which the user can choose
            optimizer = shared_if_needed(model, optimizer, f"{table.name}.tower")
        model.compile(optimizer, "binary_crossentropy", steps_per_execution=_STEPS_PER_CALL)
        return cls(layout, model)

    @property
    def table(self) -> Table:
        return self.model.tables[0]

    def fit(
        self, batches: tf.data.Dataset, epochs: int, callbacks: Sequence[keras.callbacks.Callback]
    ) -> None:
        """`batches` are this worker's own."""
        own = (lambda _: batches) if has_strategy(self.model) else batches
        self.model.fit(own, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)

    def take_shared_weights(self) -> None:
        """What asynchronous workers that finished later have added."""
        fetch_weights(self.model)

    def _predictor(self) -> Any:
        return tf.function(
            lambda x: self.model(x, training=False),
            input_signature=[self.layout.feature_spec()],
            autograph=False,
        )

    def predict(self, batches: tf.data.Dataset) -> Iterator[NDArray[np.float32]]:
        return (probabilities.numpy()[:, 0] for probabilities in map(self._predictor(), batches))

    def evaluate(self, batches: tf.data.Dataset) -> dict[str, float | None]:
        metrics, predict = ValidationScores(), self._predictor()
        for x, label, *weight in batches:
            metrics.add(label, predict(x), *weight)
        return metrics.result()

    @staticmethod
    def check_can_save(folder: Path) -> None:
        check_writable(folder / _MODEL, None)
        check_writable(folder / _LAYOUT, None)
        if os.path.lexists(folder / _TABLES):
            check_writable(folder / _TABLES / _MODEL, None)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tables = folder.resolve() / _TABLES
        self.table.snapshots = Snapshots(directory=str(tables))
        # Written aside and moved, so that a failure leaves an earlier model whole.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
            self.model.save(Path(scratch, _MODEL))
            Path(scratch, _LAYOUT).write_text(self.layout.to_json(), encoding="utf-8")
            replaced = _checkpoints_of(folder / _MODEL)
            for name in (_MODEL, _LAYOUT):
                os.replace(Path(scratch, name), folder / name)
        for name in replaced:
            _delete(tables, name)

    @classmethod
    def load(cls, folder: Path) -> "ClickModel":
        for name in (_MODEL, _LAYOUT):
            if not (folder / name).is_file():
                raise TableError(f"{folder} has no {name}. Name the --out folder of `tf-ps train`.")
        os.environ.setdefault("TF_PS_SNAPSHOTS", str(folder / _TABLES))
        layout = Layout.from_json((folder / _LAYOUT).read_text(encoding="utf-8"))
        return cls(layout, keras.models.load_model(folder / _MODEL, compile=False))

    def export(self, path: str, tower_only: bool) -> None:
        signature, features = self.layout.input_signature(), self.layout.features
        export(
            self.model, path, input_signature=signature, preprocess=features, tower_only=tower_only
        )


def _checkpoints_of(model: Path) -> list[str]:
    """Those that a .keras file refers to. One that cannot be read shows none to be its own."""
    names: list[str | None] = []

    def visit(path: str, entry: Any) -> None:
        if path.endswith("/table_state/vars/rows") and entry.size <= _REFERENCE_BYTES:
            names.append(snapshots.checkpoint_named_in(entry[()].tobytes()))

    with (
        suppress(OSError, KeyError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(model) as archive,
        h5py.File(archive.open("model.weights.h5")) as weights,
    ):
        weights.visititems(visit)
    return [name for name in names if name]


def _delete(tables: Path, name: str) -> None:
    """The new model is safe by now, so what cannot be deleted is no failure."""
    with suppress(OSError, TableError):
        Folder(tables / name).delete()
        for parent in (tables / name).parents[:2]:
            parent.rmdir()  # only if it is empty
