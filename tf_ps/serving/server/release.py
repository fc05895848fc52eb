"""One release, ready to predict: a network, its dense weights, and the rows of its tables."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps import _native
from tf_ps.compat.direct_calls import call_flat
from tf_ps.data.layout import Layout
from tf_ps.graph.errors import last_message
from tf_ps.layers.table_layer import features_of
from tf_ps.ops import unknown_keys
from tf_ps.serving.network import Network, label_columns
from tf_ps.serving.server.inputs.keras_inputs import KerasInputs
from tf_ps.serving.server.inputs.layout_inputs import LayoutInputs
from tf_ps.serving.server.query import Query, Refusal
from tf_ps.serving.server.tensors import info_of
from tf_ps.table.serving_rows import ServingRows
from tf_ps.table.table import Table, handle_of


class ServedNetwork(Network):
    """Its model's tables stay empty. Each release puts its own rows in their place for a batch.

    Attributes:
        counted: The feature of each row of the key counts.
        tables: Each, with whether the model reads its shows and clicks.
    """

    def __init__(self, model: keras.Model, layout: Layout | None) -> None:
        self.inputs = KerasInputs(model) if layout is None else LayoutInputs(layout)
        self.counted: Sequence[str] = ()
        self.lock = threading.Lock()

        def call(tensors: Mapping[str, tf.Tensor]) -> Any:
            with unknown_keys.counting() as counts:
                output = model(self.inputs.for_model(tensors), training=False)
            self.counted = tuple(counts.features)
            if layout is not None:
                output = label_columns(output, len(layout.labels) or 1)
                output.set_shape([None, len(layout.labels) or 1])
            return _by_name(output), counts.tensor()

        super().__init__(model, self.inputs.specs, call)
        outputs = self.traced.structured_outputs[0].items()
        self.outputs = {name: info_of(tf.TensorSpec.from_tensor(each)) for name, each in outputs}
        features = features_of(model)
        self.tables = {f.table: False for f in features} | {
            f.table: True for f in features if f.cvm
        }


class Rows(NamedTuple):
    held: ServingRows
    client: _native.TableClient


@dataclass(frozen=True, eq=False)
class Release:
    name: str
    published: float  # since the epoch
    network: ServedNetwork
    weights: list[tf.Tensor]
    rows: Mapping[Table, Rows]

    @property
    def is_whole(self) -> bool:
        """False once a server has lost its share of the rows."""
        return all(rows.held.bytes for rows in self.rows.values())

    def predict(self, queries: Sequence[Query]) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
        """The outputs for all their rows, and the key counts."""
        tensors = tf.nest.flatten(self.network.inputs.tensors(queries))
        try:
            with self.network.lock:
                for table, rows in self.rows.items():
                    rows.client.register(handle_of(table).id)
                found, counts = call_flat(self.network.traced, tensors + self.weights)
        except tf.errors.InvalidArgumentError as error:
            raise Refusal(f"The model refuses the request: {last_message(error)}") from None
        except (tf.errors.UnavailableError, tf.errors.FailedPreconditionError) as error:
            raise Refusal(last_message(error), HTTPStatus.SERVICE_UNAVAILABLE) from None
        outputs = {name: output.numpy() for name, output in found.items()}
        for name, output in outputs.items():
            if len(output) != sum(query.rows for query in queries):
                raise ValueError(f"The output {name!r} does not have one row for each example.")
            if output.dtype.kind == "f" and np.isnan(output).any():
                raise Refusal(f"The model's {name!r} is NaN for the values in this request.")
        return outputs, counts.numpy()


def _by_name(output: Any) -> dict[str, tf.Tensor]:
    flat = tf.nest.flatten(output)
    if not all(isinstance(each, tf.Tensor) for each in flat):
        raise ValueError("A served model's outputs must be dense tensors.")
    if isinstance(output, Mapping) and len(output) == len(flat):
        names = sorted(output)
    else:
        names = ["prediction"] if len(flat) == 1 else [f"output_{i}" for i in range(len(flat))]
    is_half = (tf.float16, tf.bfloat16).__contains__
    return {
        name: tf.cast(each, tf.float32) if is_half(each.dtype) else each
        for name, each in zip(names, flat, strict=True)
    }
