"""The networks that a job file declares, and what a function that builds one is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from tf_ps.data.layout import Layout
from tf_ps.layers.data_norm import DataNorm
from tf_ps.models.wide_deep import WideDeep
from tf_ps.online.config.job_keys import Network
from tf_ps.models.slot_features import SlotFeatures
from tf_ps.table.table import Table

_FIRST_CVM_SCALE = 1e-4  # of the variance


@dataclass(frozen=True)
class Parts:
    """The first argument of a job file's `function`, which returns a model.

    Attributes:
        features: A layer from a batch's `x` to that of the phase's `slots`, with its numbers
            scaled and bucketed. It has the names as `slots` and `dense`.
        shared: The job file's `shared` networks. A function can leave layers here for later phases.
        show: For tf_ps.Model, so that a sampled negative counts for those that were dropped.
    """

    phase: str
    tables: Mapping[str, Table]
    layout: Layout
    features: SlotFeatures
    shared: dict[str, Any]
    show: str | None


def hidden_layers(sizes: Sequence[int], name: str) -> keras.Layer:
    layers = [keras.layers.Dense(size, "relu", name=f"{name}_{i}") for i, size in enumerate(sizes)]
    return keras.Sequential(layers, name=name)


def declared(parts: Parts, table: Table, network: Network) -> WideDeep:
    def hidden(place: int, size: int) -> keras.Layer:
        # In a job's first pass no key has shows, so nothing trains the weights that CVM columns
        # meet. At the usual scale they would then throw the first release's predictions far off.
        scale = _FIRST_CVM_SCALE if network.cvm and place == 0 else 1.0
        start = keras.initializers.VarianceScaling(scale, "fan_avg", "uniform")
        return keras.layers.Dense(size, "relu", kernel_initializer=start, name=f"hidden_{place}")

    layers = [
        parts.shared[each] if isinstance(each, str) else hidden(place, each)
        for place, each in enumerate(network.tower)
    ]
    if network.data_norm:
        blocks = {"slot_dim": 2 + table.dim, "slots": len(parts.features.slots)}
        options: dict[str, Any] = dict(network.data_norm) | (blocks if network.cvm else {})
        layers.insert(0, DataNorm(name="data_norm", **options))
    return WideDeep(
        table,
        tower=keras.Sequential(layers, name="hidden") if layers else (),
        combiner=network.combiner,
        cvm=network.cvm,
        features=parts.features,
        show=parts.show,
        name=parts.phase,
    )
