"""Predictions from the copy that a follower keeps."""

import json
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.client.cluster import Cluster, default_cluster, embedded
from tf_ps.config.checks import number
from tf_ps.data.layout import Layout
from tf_ps.errors import TableError
from tf_ps.layers import table_config
from tf_ps.layers.table_layer import dense_variables
from tf_ps.ops.tracing import build_by_tracing
from tf_ps.releases.artefact import MANIFEST, unpack
from tf_ps.serving import networks_table
from tf_ps.serving.follower import Follower
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.json_text import parse_json
from tf_ps.table.table import Table


class _Network(NamedTuple):
    description: bytes
    layout: Layout
    model: keras.Model
    predict: Any


class ServingModel:
    """A published phase's network, which takes up new weights, and new slots, as they arrive.

    It can be called from several threads. No call sees the dense weights of two releases.

    Args:
        copy: The cluster that `tf-ps follow` writes to, or a Follower in this process. By default
            the last cluster connected.
        phase: By default the first that is published.
        refresh_seconds: The least time between two looks for a new release.
        build: Makes the model from `(tables by name, layout)`, if its description cannot.
    """

    def __init__(
        self,
        copy: Cluster | Follower | None = None,
        phase: str | None = None,
        *,
        refresh_seconds: float = 1.0,
        build: Callable[[dict[str, Table], Layout], keras.Model] | None = None,
    ) -> None:
        self._copy, self._phase, self._build = copy or default_cluster(), phase, build
        self._interval, self._looked = number("refresh_seconds", refresh_seconds, 0), 0.0
        self._networks = self._table(networks_table.NAME)
        self._version, self._refreshing = "", threading.Lock()
        self._current: tuple[_Network, list[tf.Tensor]] | None = None
        self.refresh()

    @property
    def release(self) -> str:
        """The folder of the base or delta that the dense weights are from."""
        return self._version.partition(" ")[0]

    @property
    def layout(self) -> Layout:
        """How to read its input: `data.read(files, model.layout, labels=False, ...)`."""
        assert self._current
        return self._current[0].layout

    def predict(self, x: Any) -> NDArray[np.float32]:
        """For one batch of `layout.feature_spec()`."""
        if time.monotonic() >= self._looked + self._interval and not self._refreshing.locked():
            self.refresh()
        assert self._current
        network, weights = self._current
        features = {name: x[name] for name in network.layout.feature_spec()}
        return keras.tree.map_structure(np.asarray, network.predict(features, weights))

    def refresh(self) -> None:
        """Looks for a new release now."""
        with self._refreshing:
            self._looked = time.monotonic()
            if self._current and networks_table.version(self._networks) in ("", self._version):
                return
            version, files = networks_table.read(self._networks)
            manifest = parse_json(files[MANIFEST])
            phase = self._phase or manifest["phases"][0]
            if phase not in manifest["phases"]:
                raise TableError(f"The phase {phase!r} is not published; {manifest['phases']} are.")
            network = self._current and self._current[0]
            if not network or network.description != files[f"{phase}.json"]:
                network = self._revive(files[f"{phase}.json"], manifest["tables"])
            weights = [tf.constant(array) for array in unpack(files[f"{phase}.npz"])]
            shapes = [
                [tuple(w.shape) for w in each] for each in (weights, dense_variables(network.model))
            ]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"The weights of {phase!r} have the shapes {shapes[0]}, but this model's "
                    f"have {shapes[1]}."
                )
            network.predict.get_concrete_function()  # while other threads still use the last
            self._current, self._version = (network, weights), version

    def _table(self, name: str) -> Table:
        if isinstance(self._copy, Follower):
            return {**self._copy.tables, networks_table.NAME: self._copy._networks}[name]
        return Table.attach(name, read_only=True, cluster=self._copy)

    def _revive(self, description: bytes, names: list[str]) -> _Network:
        fields, tables = parse_json(description), {name: self._table(name) for name in names}
        layout = Layout.from_json(json.dumps(fields["layout"]))
        if self._build:
            model = self._build(tables, layout)
        elif fields["keras"] is None:
            raise ValueError(
                f"Keras could not describe the network {fields['phase']!r}. Pass `build`."
            )
        else:
            with table_config.using(tables):
                model = keras.saving.deserialize_keras_object(fields["keras"], safe_mode=True)
        spec = layout.feature_spec()
        build_by_tracing(lambda x: model(x, training=False), spec)
        variables = dense_variables(model)

        # The weights are arguments, so that a call that is under way keeps its own.
        def predict(x: Any, weights: list[tf.Tensor]) -> Any:
            with keras.StatelessScope(list(zip(variables, weights, strict=True))):
                return model(x, training=False)

        signature = [spec, [tf.TensorSpec(each.shape, each.dtype) for each in variables]]
        return _Network(
            description,
            layout,
            model,
            tf.function(predict, input_signature=signature, autograph=False),
        )


def newest_release(
    output: str, phase: str | None, storage_options: StorageOptions
) -> tuple[str, Layout, keras.Model]:
    """An online job's newest base with its deltas, as a model in this process that stays so."""
    follower = Follower(output, cluster=embedded(), storage_options=storage_options)
    while follower.step():
        pass
    if not follower.tables:
        raise TableError(f"{output} has no base yet. An online job publishes one each midnight.")
    serving = ServingModel(follower, phase)
    assert serving._current
    network, weights = serving._current
    for variable, value in zip(dense_variables(network.model), weights, strict=True):
        variable.assign(value)
    return serving.release, network.layout, network.model
