"""The settings side of Table: making or finding one, and changing its policy."""

import json
from dataclasses import replace
from typing import Any

from tf_ps.cluster.cluster import Cluster, default_cluster
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.settings import initializer as initializers
from tf_ps.settings import optimizer_config
from tf_ps.settings.admission import Admission
from tf_ps.settings.optimizers import LearningRate, Optimizer
from tf_ps.settings.retention import Retention, Score
from tf_ps.settings.snapshots import Snapshots
from tf_ps.settings.table_settings import TableSettings, check_name
from tf_ps.storage.files import StorageOptions
from tf_ps.table.handle import Handle


class ConfiguredTable:
    snapshots: Snapshots
    storage_options: StorageOptions

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        wide: bool = False,
        optimizer: Any = None,
        wide_optimizer: Any = None,
        initializer: Any = None,
        wide_initializer: Any = None,
        seed: int = 0,
        padding_id: int | None = 0,
        precision: str = "float32",
        admission: Admission | None = None,
        retention: Retention | None = None,
        score: Score | None = None,
        read_only: bool = False,
        snapshots: Snapshots | None = None,
        storage_options: StorageOptions = None,
        cluster: Cluster | None = None,
    ) -> None:
        def given(convert: Any, **arguments: Any) -> dict[str, Any]:
            return {key: convert(value) for key, value in arguments.items() if value is not None}

        policy = {
            **given(optimizer_config.get, optimizer=optimizer, wide_optimizer=wide_optimizer),
            **given(lambda value: value, admission=admission, retention=retention, score=score),
        }
        starts = given(initializers.get, initializer=initializer, wide_initializer=wide_initializer)
        settings = TableSettings(dim, wide, precision, seed, padding_id, **starts, **policy)
        self._open(name, settings, policy, cluster, read_only)
        self.snapshots, self.storage_options = snapshots or Snapshots(), storage_options

    def _open(
        self,
        name: str,
        settings: TableSettings | None,
        policy: dict[str, Any],
        cluster: Cluster | None,
        read_only: bool,
    ) -> None:
        """What `policy` leaves out stays as it is on the servers."""
        if not isinstance(cluster, Cluster | None):
            raise TypeError(f"`cluster` must come from tf_ps.connect(...), but is {cluster!r}.")
        self._cluster, self.read_only = cluster or default_cluster(), read_only
        self.snapshots = Snapshots()
        self.storage_options = None
        self._placed = self._cluster._connection.open(check_name(name), settings)
        self._handle = Handle(self._placed, replace(self._placed.settings, **policy))
        if not read_only and self._settings.to_json() != self._placed.settings.to_json():
            self._placed.set_policy(self._settings)

    @property
    def _settings(self) -> TableSettings:
        return self._handle.settings

    def _describe(self) -> list[pb.TableInfo]:
        """Also takes in what other processes have made of the policy, except for the rates."""
        infos = self._placed.describe()
        stored = TableSettings.from_json(json.loads(infos[0].settings))
        self._handle.use(stored.with_rates_of(self._settings))
        return infos

    def _change(self, **policy: Any) -> None:
        self._check_writable()
        self._describe()
        settings = replace(self._settings, **policy)
        if difference := self._settings.schema_difference(settings):
            raise ValueError(
                f"The schema of table '{self.name}' is fixed: its {difference}. Save it, and load "
                "it into a new table with weights_only=True."
            )
        self._placed.set_policy(settings)
        self._handle.use(settings)

    def _check_writable(self) -> None:
        if self.read_only:
            raise TableError(f"Table '{self.name}' is read-only.")

    @property
    def name(self) -> str:
        return self._placed.name

    @property
    def dim(self) -> int:
        return self._settings.dim

    @property
    def wide(self) -> bool:
        return self._settings.wide

    @property
    def padding_id(self) -> int | None:
        return self._settings.padding_id

    @property
    def cluster(self) -> Cluster:
        return self._cluster

    @property
    def learning_rate(self) -> float:
        """The next update's rate. Set it to a number or a Keras schedule, at any time.

        The wide weight follows it unless there is a `wide_optimizer`.
        """
        return self._handle.rates_now()[0][0]

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        optimizer = replace(self.optimizer, learning_rate=rate)
        self._handle.use(replace(self._settings, optimizer=optimizer))

    @property
    def optimizer(self) -> Optimizer:
        return self._settings.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._change(optimizer=optimizer_config.get(optimizer))

    @property
    def wide_optimizer(self) -> Optimizer | None:
        return self._settings.wide_rule if self.wide else None

    @wide_optimizer.setter
    def wide_optimizer(self, optimizer: Any) -> None:
        self._change(wide_optimizer=optimizer and optimizer_config.get(optimizer))

    @property
    def admission(self) -> Admission | None:
        return self._settings.admission

    @admission.setter
    def admission(self, admission: Admission | None) -> None:
        self._change(admission=admission)

    @property
    def retention(self) -> Retention:
        return self._settings.retention

    @retention.setter
    def retention(self, retention: Retention | None) -> None:
        self._change(retention=retention or Retention())

    @property
    def score(self) -> Score:
        return self._settings.score

    @score.setter
    def score(self, score: Score) -> None:
        self._change(score=score)

    def __repr__(self) -> str:
        where = ",".join(self._cluster.addresses) or "embedded"
        return f"<tf_ps.Table '{self.name}' dim={self.dim} wide={self.wide} {where}>"
