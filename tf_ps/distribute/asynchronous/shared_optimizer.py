"""tf_ps.distribute.SharedOptimizer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_ps.client.cluster import Cluster, default_cluster
from tf_ps.compat import private_api
from tf_ps.config import optimizer_config
from tf_ps.config.checks import integer
from tf_ps.config.optimizers import DecayedSum, LearningRate, Optimizer
from tf_ps.config.table_settings import check_name
from tf_ps.distribute.asynchronous.bounded_staleness import BoundedStaleness
from tf_ps.distribute.asynchronous.shared_variables import SharedVariables
from tf_ps.graph.placement import on_cpu
from tf_ps.graph.tracing import tensors_in
from tf_ps.jobs.job import current_job, is_leader, joins_others, leader_of, membership_of
from tf_ps.layers import copies
from tf_ps.layers.table_state import load_rows
from tf_ps.ops.library import check_backend
from tf_ps.ops.step import statistics
from tf_ps.ops.step.optimizers import unwrapped
from tf_ps.table import snapshots
from tf_ps.table.dense import DenseTable, blocks_of

# Keras does these before the gradient leaves the process, exactly as for any other optimiser.
_LOCAL_OPTIONS = (
    "clipnorm",
    "global_clipnorm",
    "clipvalue",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)


@dataclasses.dataclass
class SharedState:
    """Apart from the optimiser, whose attributes Keras tracks and saves."""

    weights: SharedVariables | None = None
    statistics: list[SharedVariables] = dataclasses.field(default_factory=list)
    staleness: BoundedStaleness | None = None
    variables_of_model: Callable[[], Sequence[keras.Variable]] = tuple
    starts_from_own_values: bool = False
    has_begun_a_fit: bool = False

    def all(self) -> list[SharedVariables]:
        return [self.weights, *self.statistics] if self.weights else []


@keras.saving.register_keras_serializable("tf_ps")
class SharedOptimizer(keras.optimizers.Optimizer):
    """Keeps a model's dense weights on the table servers, for asynchronous workers.

    Each step pushes its gradients, and pulls the weights as all workers have left them. The chief's
    weights are the first values, unless the servers have some already. In a job of several workers,
    `tf_ps.Model.compile` wraps its optimiser in one of these by itself.

    Args:
        optimizer: SGD, Adagrad, Adam, AdamW or Ftrl from Keras, or one from tf_ps.optimizers. Its
            learning rate becomes this optimiser's; a schedule goes by this worker's own steps.
        name: The name of the dense table that holds the weights.
        max_staleness: A worker waits rather than get more steps than this ahead of the slowest one
            that is training. By default none ever waits.
        cluster: Where the table lives. By default the cluster that was opened last, or else this
            process.

    Raises:
        ValueError: The servers cannot run this optimiser, or a strategy is in scope.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> model.compile(tf_ps.distribute.SharedOptimizer("adam"), "binary_crossentropy")
        >>> history = model.fit(ids, labels, verbose=0)
        >>> model.optimizer.tables[0].name
        'tower'
    """

    def __init__(
        self,
        optimizer: str | Optimizer | keras.optimizers.Optimizer = "adam",
        *,
        name: str = "tower",
        max_staleness: int | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        check_backend()
        if tf.distribute.has_strategy():
            raise ValueError("SharedOptimizer is for workers without a tf.distribute strategy.")
        on_servers, rate, local = _take_apart(optimizer)
        super().__init__(rate, name=check_name(name), **local)
        if max_staleness is not None:
            max_staleness = integer("max_staleness", max_staleness, 1, 2**31)
        self.max_staleness = max_staleness
        self._server_optimizer, self._cluster, self._shares = on_servers, cluster, SharedState()

    @property
    def tables(self) -> list[DenseTable]:
        """The weights' and then the statistics'. There are none until the optimiser is built."""
        return [share.table for share in self._shares.all()]

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        if bound := [variable.path for variable in variables if variable.constraint]:
            raise ValueError(
                f"The servers cannot apply the constraints of {bound}. Leave them out."
            )
        super().build(variables)
        shares, job = self._shares, current_job()
        with tf.init_scope():
            if late := [v.path for v in variables if not v.value.is_initialized()]:
                raise ValueError(
                    f"{late} have no values yet to share. Call the model on a batch before `fit`."
                )
            # As a schedule, so that each push carries the rate that callbacks have set.
            on_servers = dataclasses.replace(
                self._server_optimizer, learning_rate=lambda _: self._rate()
            )
            shares.weights = SharedVariables(self.name, variables, on_servers, self._cluster)
            shares.statistics = self._share_statistics(shares.variables_of_model())
            if self.max_staleness and membership_of(job):
                shares.staleness = BoundedStaleness(job, self.name, self.max_staleness)
            self._set_first_values()
            self.resume()

    def _share_statistics(self, variables: Sequence[keras.Variable]) -> list[SharedVariables]:
        """A table for each decay. Those of a layer that another model has shared stay there."""
        declared = [(v, found) for v in variables if (found := statistics.declaration_of(v))]
        for number, decay in enumerate(dict.fromkeys(found.decay for _, found in declared)):
            new = [
                (v, found) for v, found in declared if found.decay == decay and not found.shared_in
            ]
            if new:
                name, alike = f"{self.name}.statistics{number}", [v for v, _ in new]
                share = SharedVariables(name, alike, DecayedSum(decay), self._cluster)
                for _, found in new:
                    found.shared_in = share
        return list(dict.fromkeys(found.shared_in for _, found in declared))

    def _rate(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.learning_rate)

    def _set_first_values(self) -> None:
        shares, job, signal = self._shares, current_job(), f"first values of {self.name}"
        empty = [share for share in shares.all() if not share.table.has_values]
        if is_leader(job):
            overwrites = shares.starts_from_own_values and not joins_others(job)
            for share in shares.all() if overwrites else empty:
                share.overwrite()
            job.announce(signal)
        elif empty:
            job.wait_for(signal, sender=leader_of(job))

    def pull(self) -> None:
        """Sets the model's variables to the servers' values."""
        for share in self._built_shares():
            share.pull()

    def overwrite(self) -> None:
        """Sets the servers' values to the model's variables. The optimiser's state stays."""
        for share in self._built_shares():
            share.overwrite()
            share.pull()

    def resume(self) -> None:
        """Takes this worker's place among those that train, with fresh weights."""
        if self._shares.staleness:
            self._shares.staleness.start()
        self.pull()

    def pause(self) -> None:
        """Under `max_staleness`, lets the others run on. Fetches fresh weights."""
        if self._shares.staleness:
            self._shares.staleness.stop()
        self.pull()

    def _built_shares(self) -> list[SharedVariables]:
        if not self._shares.weights:
            raise ValueError("The optimiser has no weights yet. Call its build(variables) first.")
        return self._shares.all()

    def _backend_update_step(
        self,
        grads: Sequence[tf.Tensor],
        variables: Sequence[keras.Variable],
        learning_rate: tf.Tensor,
    ) -> None:
        weights, staleness = self._shares.weights, self._shares.staleness
        assert weights
        if staleness is None:
            weights.push(variables, grads)
        else:
            with on_cpu(), tf.control_dependencies(tensors_in(list(grads))):
                is_fresh = tf.numpy_function(staleness.step, [], tf.bool)
            tf.cond(tf.reshape(is_fresh, []), lambda: weights.push(variables, grads), lambda: None)
        weights.pull()

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        if self.built:
            self.pause()

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for number, table in enumerate(self.tables):
            packed = snapshots.pack(blocks_of(table), private_api.file_being_saved())
            store[f"table{number}"] = np.frombuffer(packed, np.uint8)

    def load_own_variables(self, store: Any) -> None:
        saved = {key: store[key] for key in store.keys()}  # noqa: SIM118 (a store is not a dict)
        count = sum(key.startswith("table") for key in saved)
        blobs = [saved.pop(f"table{number}") for number in range(count)]
        super().load_own_variables(saved)
        for share, blob in zip(self._shares.all(), blobs, strict=False):
            # `load_model` has just given first values to a table that nobody trains.
            blocks = blocks_of(share.table)
            load_rows(blocks, np.asarray(blob).tobytes(), is_live=blocks.stats()["steps"] > 0)
            share.note_generation()

    def get_config(self) -> dict[str, Any]:
        own = super().get_config()
        return {
            "name": self.name,
            "max_staleness": self.max_staleness,
            "rule": optimizer_config.to_json(self._server_optimizer),
            **{option: own[option] for option in ("learning_rate", *_LOCAL_OPTIONS)},
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> "SharedOptimizer":
        config, cluster = dict(config), default_cluster()
        if private_api.model_being_cloned() is not None and cluster.addresses:
            config["name"] = copies.name_for_copy(config["name"], cluster, always=True)
        on_servers, rate = (
            optimizer_config.from_json(config.pop("rule")),
            config.pop("learning_rate"),
        )
        local = {option: config.pop(option) for option in _LOCAL_OPTIONS}
        rate = keras.saving.deserialize_keras_object(rate, custom_objects)
        return cls(_Parts(on_servers, rate, local), **config)


class _Parts(NamedTuple):
    on_servers: Optimizer
    learning_rate: LearningRate
    local_options: dict[str, Any]


def _take_apart(optimizer: str | Optimizer | keras.optimizers.Optimizer) -> _Parts:
    if isinstance(optimizer, _Parts):
        return optimizer
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        on_servers = optimizer_config.get(optimizer)
        return _Parts(on_servers, on_servers.learning_rate, {})
    if private_api.excludes_from_weight_decay(optimizer):
        raise ValueError("The servers cannot honour exclude_from_weight_decay(). Leave it out.")
    config = optimizer.get_config()
    local = {option: config.pop(option, None) for option in _LOCAL_OPTIONS}
    rate = private_api.learning_rate_of(optimizer)
    on_servers = optimizer_config.get(type(optimizer).from_config({**config, "learning_rate": 0.0}))
    return _Parts(on_servers, rate, local)


def shared_optimizer_of(model: keras.Model) -> SharedOptimizer | None:
    optimizer = unwrapped(getattr(model, "optimizer", None))
    return optimizer if isinstance(optimizer, SharedOptimizer) else None


def shared_state_of(optimizer: SharedOptimizer) -> SharedState:
    return optimizer._shares


def server_optimizer_of(optimizer: SharedOptimizer) -> Optimizer:
    return optimizer._server_optimizer


def has_weights_to_fetch(optimizer: SharedOptimizer) -> bool:
    """Before it is built: others have trained the tower, and this model has not been loaded."""
    cluster = optimizer._cluster or default_cluster()
    return not optimizer._shares.starts_from_own_values and optimizer.name in cluster.tables()
