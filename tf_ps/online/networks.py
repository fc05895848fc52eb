"""The networks that a job file declares, and what a function that builds one is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from tf_ps.data.layout import Layout
from tf_ps.layers.data_norm import DataNorm
from tf_ps.models.ranking_model import RankingModel
from tf_ps.models.runs.building import MODELS, deep_only, slot_tables
from tf_ps.models.slot_features import SlotFeatures
from tf_ps.models.tasks import tasks_of
from tf_ps.models.tower import TowerOptions, hidden_layer
from tf_ps.online.config.job_keys import Network
from tf_ps.table.table import Table

_FIRST_CVM_SCALE = 1e-4  # of the variance


@dataclass(frozen=True)
class Parts:
    """What a job file's `function` gets to build a phase's model from.

    Attributes:
        phase: The phase's name.
        tables: The job's tables, by name.
        layout: That of the phase's data.
        features: A layer from a batch's `x` to that of the phase's `slots`, with its numbers scaled
            and bucketed. It has the names as `slots` and `dense`.
        shared: The job file's `shared` networks. A function can leave layers here for later phases.
        show: For `tf_ps.Model`, so that a sampled negative counts for those that were dropped.

    Examples:
        >>> def build(parts: tf_ps.online.Parts, width=64):  # network: {function: "FILE.py:build"}
        ...     table = parts.tables["features"]
        ...     return tf_ps.models.DCN(table, tower=[width], features=parts.features)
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


def declared(parts: Parts, table: Table, network: Network) -> RankingModel:
    by_column = {column: parts.tables[name] for column, name in network.tables.items()}
    others = slot_tables(parts.layout, parts.features, by_column)
    normalization = None
    if network.data_norm:
        if network.cvm and any(other.dim != table.dim for other in others.values()):
            raise ValueError("`data_norm` of CVM columns needs tables of one width.")
        blocks = {"slot_dim": 2 + table.dim, "slots": len(parts.features.slots)}
        options: dict[str, Any] = dict(network.data_norm) | (blocks if network.cvm else {})
        normalization = DataNorm(name="data_norm", **options)
    return MODELS[network.model](
        table,
        **_tower(parts, network),
        normalization=normalization,
        combiner=network.combiner,
        cvm=network.cvm,
        features=parts.features,
        tasks=tasks_of(parts.layout),
        slot_tables=others,
        deep_only=deep_only(parts.layout, parts.features),
        show=parts.show,
        name=parts.phase,
    )


def _tower(parts: Parts, network: Network) -> dict[str, Any]:
    if network.experts:
        return network.model_dump(include={"tower", "experts", "dropout", "batch_norm"})
    layers, options = [], TowerOptions(network.dropout, network.batch_norm)
    for place, each in enumerate(network.tower):
        if isinstance(each, str):
            layers.append(parts.shared[each])
            continue
        # In a job's first pass no key has shows, so nothing trains the weights that CVM columns
        # meet. At the usual scale they would then throw the first release's predictions far off.
        scale = _FIRST_CVM_SCALE if network.cvm and place == 0 else 1.0
        start = keras.initializers.VarianceScaling(scale, "fan_avg", "uniform")
        layers += hidden_layer(each, f"hidden_{place}", options, kernel_initializer=start)
    return {"tower": keras.Sequential(layers, name="hidden") if layers else ()}


def takes_new_slots(model: RankingModel, network: Network) -> bool:
    """Whether one kernel reads the slots, each as a block of the same width."""
    widths = {table.dim for table in model.tables}
    first_is_shared = not model.tasks or bool(network.tower)
    return network.model != "dcn" and not network.experts and len(widths) == 1 and first_is_shared
