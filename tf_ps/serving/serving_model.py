"""Predictions from the copy that a follower keeps."""

import atexit
import logging
import threading
import weakref
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps._periodic import Periodic
from tf_ps.client.cluster import Cluster, default_cluster, embedded
from tf_ps.config.checks import number
from tf_ps.data.layout import Layout
from tf_ps.errors import TableError
from tf_ps.releases.artefact import MANIFEST, unpack
from tf_ps.serving import networks_table
from tf_ps.serving.follower import Follower
from tf_ps.serving.network import Build, Network, published_phase, revive
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.json_text import parse_json
from tf_ps.table.table import Table

logger = logging.getLogger("tf_ps")


_refreshers: weakref.WeakSet[Periodic] = weakref.WeakSet()


class _Loaded(NamedTuple):
    version: str
    description: bytes
    layout: Layout
    network: Network
    weights: list[tf.Tensor]


class ServingModel:
    """A published phase's network, which takes up new weights, and new slots, as they arrive.

    It can be called from several threads. No call sees the dense weights of two releases.

    Args:
        copy: The cluster that `tf-ps follow` writes to, or a Follower in this process. By default
            the last cluster connected.
        phase: By default the first that is published.
        refresh_seconds: How soon a thread of its own finds a new release. With 0 there is no such
            thread, and each `predict` looks first.
        build: Makes the model from `(tables by name, layout)`, if its description cannot.

    Raises:
        TableError: The serving copy has no release yet, or no such phase.

    Examples:
        >>> follower = tf_ps.online.Follower("output")
        >>> applied = follower.step()
        >>> model = tf_ps.online.ServingModel(follower, refresh_seconds=0)
        >>> batches = tf_ps.data.read("logs/20240501", model.layout, batch_size=2, labels=False)
        >>> model.predict(next(iter(batches))).shape
        (2, 1)
    """

    def __init__(
        self,
        copy: Cluster | Follower | None = None,
        phase: str | None = None,
        *,
        refresh_seconds: float = 1.0,
        build: Build | None = None,
    ) -> None:
        self._copy, self._phase, self._build = copy or default_cluster(), phase, build
        self._interval = number("refresh_seconds", refresh_seconds, 0)
        self._networks, self._refreshing = self._table(networks_table.NAME), threading.Lock()
        self._current = self._load(None)
        if self._interval:
            _Refresher(self, self._interval / 2).start()

    @property
    def release(self) -> str:
        """The folder of the base or delta that the dense weights are from."""
        return self._current.version.partition(" ")[0]

    @property
    def layout(self) -> Layout:
        """How to read its input: `data.read(files, model.layout, labels=False, ...)`."""
        return self._current.layout

    def predict(self, x: Any) -> NDArray[np.float32]:
        """Predicts with the newest release that the model has taken up.

        Args:
            x: One batch that fits `layout.feature_spec()`.

        Returns:
            float32 `[batch, labels]`, or `[batch, 2]` from a softmax head.
        """
        if not self._interval and not self._refreshing.locked():
            self.refresh()
        *_, layout, network, weights = self._current
        features = {name: x[name] for name in layout.feature_spec()}
        return keras.tree.map_structure(np.asarray, network.predict(features, weights))

    def refresh(self) -> None:
        """Looks for a new release now."""
        with self._refreshing:
            if networks_table.version(self._networks) not in ("", self._current.version):
                self._current = self._load(self._current)

    def _load(self, last: _Loaded | None) -> _Loaded:
        version, files = networks_table.read(self._networks)
        manifest = parse_json(files[MANIFEST])
        phase = published_phase(manifest, self._phase)
        description = files[f"{phase}.json"]
        if last and last.description == description:
            layout, network = last.layout, last.network
        else:
            tables = {name: self._table(name) for name in manifest["tables"]}
            layout, model = revive(description, tables, self._build)
            network = Network(model, layout.feature_spec(), lambda x: model(x, training=False))
        weights = network.weights_from(unpack(files[f"{phase}.npz"]), phase)
        return _Loaded(version, description, layout, network, weights)

    def _table(self, name: str) -> Table:
        if isinstance(self._copy, Follower):
            return {**self._copy.tables, networks_table.NAME: self._copy._networks}[name]
        return Table.attach(name, read_only=True, cluster=self._copy)


class _Refresher(Periodic):
    """It lives as long as its model, and does not keep that alive."""

    def __init__(self, model: ServingModel, seconds: float) -> None:
        super().__init__("tf_ps refresh", min(seconds, threading.TIMEOUT_MAX), self._refresh)
        self._model, self._last_news = weakref.ref(model), ""
        _refreshers.add(self)

    def _refresh(self) -> None:
        if not (model := self._model()):
            self.stop()
            return
        try:
            model.refresh()
            self._last_news = ""
        except Exception as error:  # a user's layers may raise anything
            if str(error) != self._last_news:
                logger.warning("The release %s serves on: %s", model.release, error)
            self._last_news = str(error)


@atexit.register
def _close_refreshers() -> None:
    """Or one could be ended within native code."""
    for refresher in list(_refreshers):
        refresher.close()


def newest_release(
    output: str, phase: str | None, storage_options: StorageOptions
) -> tuple[str, Layout, keras.Model]:
    """An online job's newest base with its deltas, as a model in this process that stays so."""
    follower = Follower(output, cluster=embedded(), storage_options=storage_options)
    while follower.step():
        pass
    if not follower.tables:
        raise TableError(f"{output} has no base yet. An online job publishes one each midnight.")
    serving = ServingModel(follower, phase, refresh_seconds=0)
    *_, layout, network, weights = serving._current
    for variable, value in zip(network.variables, weights, strict=True):
        variable.assign(value)
    return serving.release, layout, network.model
