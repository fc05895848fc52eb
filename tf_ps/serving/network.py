"""A release's network, apart from its weights."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.data.layout import Layout
from tf_ps.errors import TableError
from tf_ps.graph.tracing import build_by_tracing
from tf_ps.layers import table_config
from tf_ps.layers.table_layer import dense_variables
from tf_ps.storage.json_text import parse_json
from tf_ps.table.table import Table

Build = Callable[[dict[str, Table], Layout], keras.Model]


class Network:
    """Traced once. The dense weights are arguments, so a call that is under way keeps its own.

    Args:
        call: Runs the model on inputs of these `specs`.
    """

    def __init__(self, model: keras.Model, specs: Any, call: Callable[[Any], Any]) -> None:
        build_by_tracing(call, specs)
        self.model, self.variables = model, dense_variables(model)

        def predict(x: Any, weights: list[tf.Tensor]) -> Any:
            with keras.StatelessScope(list(zip(self.variables, weights, strict=True))):
                return call(x)

        signature = [specs, [tf.TensorSpec(each.shape, each.dtype) for each in self.variables]]
        self.predict = tf.function(predict, input_signature=signature, autograph=False)
        self.traced = self.predict.get_concrete_function()

    def weights_from(self, arrays: Sequence[NDArray[Any]], phase: str) -> list[tf.Tensor]:
        given, own = ([tuple(w.shape) for w in each] for each in (arrays, self.variables))
        if given != own:
            raise ValueError(
                f"The weights of {phase!r} have the shapes {given}, but this model's have {own}."
            )
        return [tf.constant(array) for array in arrays]


def published_phase(manifest: Mapping[str, Any], wanted: str | None) -> str:
    """By default the first."""
    if wanted and wanted not in manifest["phases"]:
        raise TableError(f"The phase {wanted!r} is not published; {manifest['phases']} are.")
    return wanted or manifest["phases"][0]


def revive(
    description: bytes, tables: dict[str, Table], build: Build | None = None
) -> tuple[Layout, keras.Model]:
    """From a phase's JSON file in a release."""
    fields = parse_json(description)
    layout = Layout.from_json(json.dumps(fields["layout"]))
    if build:
        return layout, build(tables, layout)
    if fields["keras"] is None:
        raise ValueError(
            f"Keras could not describe the network {fields['phase']!r}. Pass `build` to "
            "tf_ps.online.ServingModel, or give its layers a `get_config`."
        )
    with table_config.using(tables):
        return layout, keras.saving.deserialize_keras_object(fields["keras"], safe_mode=True)


def label_columns(output: tf.Tensor, labels: int) -> tf.Tensor:
    """`[batch, labels]` of any model's output. A softmax has the click last."""
    return tf.reshape(output, [tf.shape(output)[0], -1])[:, -labels:]
