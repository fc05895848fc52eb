"""A model together with the layout of its click logs: what the commands train and apply."""

import hashlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.data import Layout
from tf_ps.data.raw_inputs import features_of_lists, list_signature
from tf_ps.jobs.job import current_job
from tf_ps.layers.table_layer import tables_of
from tf_ps.metrics.validation_scores import ValidationScores
from tf_ps.ops.stock.feature_keys import column_salts, feature_keys
from tf_ps.serving.exporting import export
from tf_ps.serving.network import label_columns
from tf_ps.storage.files import StorageOptions
from tf_ps.table.table import Table
from tf_ps.training.asynchronous import fetch_weights
from tf_ps.training.model import has_strategy


@dataclass(frozen=True)
class ClickModel:
    layout: Layout
    model: keras.Model

    @property
    def tables(self) -> list[Table]:
        return tables_of(self.model)

    @property
    def learning_rate(self) -> float:
        """Of the tower. A strategy's variables convert only through NumPy."""
        return float(self.model.optimizer.learning_rate.numpy())

    def fit(
        self,
        batches: tf.data.Dataset,
        epochs: int,
        callbacks: Sequence[keras.callbacks.Callback],
        seed: int,
    ) -> None:
        """`batches` are this worker's own."""
        self._seed_dropout(seed)
        own = (lambda _: batches) if has_strategy(self.model) else batches
        with _without_false_alarms():
            self.model.fit(own, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)

    def _seed_dropout(self, seed: int) -> None:
        """Keras does not save these states, so they follow from the steps taken, which it does."""
        weights = set(map(id, self.model.weights))
        steps = int(self.model.optimizer.iterations.numpy())
        for i, state in enumerate(v for v in self.model.variables if id(v) not in weights):
            digest = hashlib.sha256(repr((seed, steps, current_job().index, i)).encode()).digest()
            state.assign([int.from_bytes(digest[:3], "little"), 0])

    def take_shared_weights(self) -> None:
        """What asynchronous workers that finished later have added."""
        fetch_weights(self.model)

    @cached_property
    def _predictor(self) -> Callable[[Any], NDArray[np.float32]]:
        spec, labels = self.layout.feature_spec(), len(self.layout.labels) or 1
        # Concrete, or TensorFlow takes a search's many models for one that keeps being retraced.
        call = tf.function(
            lambda x: label_columns(self.model(x, training=False), labels), autograph=False
        ).get_concrete_function(spec)
        return lambda x: call({name: x[name] for name in spec}).numpy()

    def predict(self, batches: Iterable[Any]) -> Iterator[tuple[NDArray[np.float32], Any]]:
        """`[batch, labels]`, and beside it the batch's text if it has any."""
        return ((self._predictor(x), x["text"].numpy() if "text" in x else None) for x in batches)

    def evaluate(self, batches: Iterable[Any]) -> ValidationScores:
        """A batch's text, if it has any, names each example's group."""
        scores, salt = ValidationScores(self.layout.tasks), column_salts(["group"])
        for x, label, *weight in batches:
            groups = feature_keys(x["text"][:, 0], salt).numpy() if "text" in x else None
            scores.add(label.numpy(), self._predictor(x), weight[0] if weight else None, groups)
        return scores

    def loss_on(self, batches: Iterable[Any]) -> float:
        """The loss that it is trained with, as a weighted mean."""
        mean, loss = keras.metrics.Mean(), keras.losses.get(self.model.loss)
        for x, label, *weight in batches:
            each = getattr(loss, "call", loss)(label, tf.constant(self._predictor(x)))
            mean.update_state(each, *weight)
        return float(mean.result())

    def export(
        self, path: str, inputs: str, tower_only: bool, storage_options: StorageOptions = None
    ) -> None:
        """`inputs` is "columns", "examples" or "keys"."""
        layout = self.layout
        choices: dict[str, tuple[Any, Callable[[Any], Any] | None]] = {
            "columns": (layout.input_signature(), layout.features),
            "examples": (list_signature(layout), partial(features_of_lists, layout)),
            "keys": (layout.feature_spec(), None),
        }
        signature, preprocess = choices[inputs]
        export(
            self.model,
            path,
            input_signature=signature,
            preprocess=preprocess,
            tower_only=tower_only,
            examples=inputs == "examples",
            storage_options=storage_options,
        )


@contextmanager
def _without_false_alarms() -> Iterator[None]:
    """A log's batches have no length, and a search's short fits look like one that is retraced."""

    def is_news(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    tf.get_logger().addFilter(is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your input ran out of data")
            yield
    finally:
        tf.get_logger().removeFilter(is_news)
