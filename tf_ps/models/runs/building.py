"""Makes the model of a recipe."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ps.client.cluster import Cluster
from tf_ps.config.optimizers import Adam, ShowAdagrad
from tf_ps.config.recipe import MODEL_NAMES, Recipe
from tf_ps.data import Layout
from tf_ps.data.examples import Examples
from tf_ps.data.formats.names import Header
from tf_ps.graph.tracing import build_by_tracing
from tf_ps.models.dcn import DCN
from tf_ps.models.deep_fm import DeepFM
from tf_ps.models.ranking_model import RankingModel
from tf_ps.models.runs.click_model import ClickModel
from tf_ps.models.slot_features import SlotFeatures
from tf_ps.models.tasks import loss_for, tasks_of
from tf_ps.models.wide_deep import WideDeep
from tf_ps.table.table import Table
from tf_ps.training.asynchronous import shared_if_needed

MODELS: dict[str, type[RankingModel]] = dict(zip(MODEL_NAMES, (WideDeep, DeepFM, DCN), strict=True))
STEPS_PER_CALL = 16

_VECTOR_OPTIMIZER = ShowAdagrad(0.3, initial_g2sum=3)
_WIDE_OPTIMIZER = ShowAdagrad(0.1, initial_g2sum=0.3)
# Batch normalisation magnifies the gradients of small vectors, and Adam's steps stay bounded.
_VECTOR_OPTIMIZER_UNDER_BATCH_NORM = Adam(0.005)
_LEAST_SCALE = 0.1  # of a log-scaled number, which in the sample may hardly vary


def build(
    recipe: Recipe, layout: Layout, cluster: Cluster, sample: Examples | None, **options: Any
) -> ClickModel:
    """`sample` shows the scale of the numbers, labels and weights. `options` are for the model."""
    keras.utils.set_random_seed(recipe.seed)
    layout = _with_label_units(layout, sample) if sample else layout
    numbers = layout.dense + layout.floats
    scaling = _scaling(sample, len(layout.floats)) if sample and layout.dense else None
    features = SlotFeatures(layout.slots, layout.slots, numbers, layout.sequences, scaling)
    model = MODELS[recipe.model](
        _table(recipe, recipe.table, recipe.dim, cluster),
        tower=recipe.tower,
        cvm=recipe.cvm,
        combiner=recipe.combiner or _combiner_for(layout),
        features=features,
        dropout=recipe.dropout,
        batch_norm=recipe.batch_norm,
        tasks=tasks_of(layout),
        experts=recipe.experts,
        slot_tables=slot_tables(layout, features, _own_tables(recipe, layout, cluster)),
        deep_only=deep_only(layout, features),
        name=recipe.model.replace("-", "_"),
        **options,
    )
    # Or the unit of the weights would act as a learning rate.
    mean = float(sample.parts["weight"].mean(dtype=float)) if sample and layout.weight else 0
    loss_weight = 1 / mean if mean else None
    built = ready_to_train(layout, model, recipe.learning_rate, loss_weight)
    if sample:
        _start_at_the_base_rates(model, layout, sample)
    return built


def ready_to_train(
    layout: Layout, model: RankingModel, learning_rate: float, loss_weight: float | None
) -> ClickModel:
    optimizer = adam = keras.optimizers.Adam(learning_rate)
    if not tf.distribute.has_strategy():  # named after the table, which the user can choose
        optimizer = shared_if_needed(model, adam, f"{model.embed.deep.table.name}.tower")
    if optimizer is adam:
        adam.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    loss = loss_for(model.tasks)
    model.compile(optimizer, loss, loss_weights=loss_weight, steps_per_execution=STEPS_PER_CALL)
    build_by_tracing(lambda x: model(x, training=False), layout.feature_spec())
    return ClickModel(layout, model)


def _combiner_for(layout: Layout) -> str:
    """All keys of a list take the same step, so the sum of a long one moves too far and diverges.

    But "sqrtn" divides by the norm of the ids' weights, which would lose the value of a lone id.
    """
    return "sum" if "id_weights" in layout.feature_spec() else "sqrtn"


def show_source(layout: Layout, negative_rate: float) -> str | None:
    """A negative that was kept stands for those that were not."""
    return "sample_weight" if negative_rate < 1 and not layout.weight else None


def slot_tables(
    layout: Layout, features: SlotFeatures, by_column: Mapping[str, Table]
) -> dict[int, Table]:
    """A column's table is also that of the columns whose keys it shares."""
    spaces, by_space = dict(zip(layout.slots, layout.key_spaces, strict=True)), dict[str, Table]()
    for column, table in by_column.items():
        if by_space.setdefault(spaces[column], table) is not table:
            raise ValueError(f"The columns with the keys of {spaces[column]!r} need one table.")
    return {
        place: by_space[spaces[column]]
        for place, column in enumerate(features.columns)
        if spaces.get(column) in by_space
    }


def deep_only(layout: Layout, features: SlotFeatures) -> list[int]:
    """A key has one wide weight, which cannot mean both "is the item" and "is in the history".

    So of the columns that share keys, one gets it: preferably one of single values.
    """
    spaces = dict(zip(layout.slots, layout.key_spaces, strict=True))

    def rank(name: str) -> tuple[bool, bool]:
        column = layout.column(name)
        return column.multi_value or bool(column.sequence), name != spaces[name]

    owners: dict[str, str] = {}
    for name in sorted((name for name in features.columns if name in spaces), key=rank):
        owners.setdefault(spaces[name], name)
    columns = enumerate(features.columns)
    return [place for place, name in columns if name in spaces and owners[spaces[name]] != name]


def _own_tables(recipe: Recipe, layout: Layout, cluster: Cluster) -> dict[str, Table]:
    header, widths = Header(layout.slots, "The data's list of categories"), dict[str, int]()
    for column, dim in (recipe.column_dim or {}).items():
        space = layout.key_spaces[header.position(column)]
        if widths.setdefault(space, dim) != dim:
            raise ValueError(f"The columns with the keys of {space!r} need one width.")
    tables: dict[str, Table] = {}
    for space, dim in widths.items():
        name = f"{recipe.table}.{re.sub(r'[^a-zA-Z0-9_-]+', '_', space)[:40]}"
        is_taken = any(table.name == name for table in tables.values())
        tables[space] = _table(recipe, f"{name}.{len(tables)}" if is_taken else name, dim, cluster)
    return tables


def _table(recipe: Recipe, name: str, dim: int, cluster: Cluster) -> Table:
    """One that is on the servers already keeps its optimisers."""
    vector = _VECTOR_OPTIMIZER_UNDER_BATCH_NORM if recipe.batch_norm else _VECTOR_OPTIMIZER
    exists = cluster.addresses and name in cluster.tables()
    policy: dict[str, Any] = (
        {} if exists else {"optimizer": vector, "wide_optimizer": _WIDE_OPTIMIZER}
    )
    fixed: dict[str, Any] = {"seed": recipe.seed, "precision": recipe.precision}
    table = Table(name, dim, wide=True, cluster=cluster, **fixed, **policy)
    if recipe.table_learning_rate is not None:
        set_learning_rate(table, recipe.table_learning_rate)
    return table


def set_learning_rate(table: Table, rate: float) -> None:
    """The wide weight follows, unless its optimiser is of another kind, on another scale."""
    table.learning_rate, wide = rate, table.wide_optimizer
    if wide is not None and type(wide) is type(table.optimizer):
        table.wide_optimizer = replace(wide, learning_rate=rate)


def _scaling(sample: Examples, lists: int) -> list[tuple[float, float]]:
    numbers = np.nan_to_num(sample.parts["dense"])
    logs = np.sign(numbers) * np.log1p(np.abs(numbers))
    means, scales = logs.mean(axis=0, dtype=float), logs.std(axis=0, dtype=float)
    found = zip(means.tolist(), np.maximum(scales, _LEAST_SCALE).tolist(), strict=True)
    return [*found, *[(0.0, 1.0)] * lists]


def _with_label_units(layout: Layout, sample: Examples) -> Layout:
    """Detection saw only the first rows, in which a rare amount may always be 0."""
    labels = dict(zip(layout.labels, sample.parts["label"].T.astype(float), strict=True))
    columns = [
        replace(column, mean=float(values.mean()), scale=float(values.std()))
        if column.task == "regression" and np.ptp(values := labels[column.name]) > 1e-20
        else column
        for column in layout.columns
    ]
    return replace(layout, columns=tuple(columns))


def _start_at_the_base_rates(model: RankingModel, layout: Layout, sample: Examples) -> None:
    """Or a small log's few steps would go into learning them, and leave them in the rows."""
    weights = sample.parts.get("weight", np.ones(len(sample))).astype(float)
    rates = weights @ sample.parts["label"] / (weights.sum() or 1)
    for head, kind, rate in zip(model.tower.heads(), layout.tasks.values(), rates, strict=True):
        if kind == "binary" and 1e-6 < rate < 1 - 1e-6:
            head.bias.assign([np.log(rate / (1 - rate))])
