"""What the ranking models share: their inputs, their heads and their config."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_ps.layers import table_config
from tf_ps.models.packed_inputs import Embed
from tf_ps.models.slot_embedding import SlotEmbedding
from tf_ps.models.tasks import Task, as_tasks
from tf_ps.models.tower import Tower, TowerOptions
from tf_ps.table.table import Table
from tf_ps.training.split_model import SplitModel

_CHOICES = {
    "combiner": ("sum", "mean", "sqrtn", "max"),
    "wide_mode": ("logit", "concat"),
    "head": ("sigmoid", "softmax"),
}


class RankingModel(SplitModel):
    """A subclass is its tower. `WideDeep` describes the arguments."""

    _TOWER: ClassVar[type[Tower]]
    _NEEDS_WIDE: ClassVar[bool] = True
    _NEEDS_VECTORS: ClassVar[bool] = False
    _TOWER_ARGUMENTS: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        table: Table,
        wide_table: Table | None = None,
        *,
        tower: Sequence[int] | keras.Layer = (256, 128, 64),
        combiner: str = "sum",
        cvm: bool = False,
        wide_mode: str = "logit",
        head: str = "sigmoid",
        features: keras.Layer | None = None,
        slots: int | None = None,
        device: str | None = None,
        normalization: keras.Layer | None = None,
        dropout: float = 0.0,
        batch_norm: bool = False,
        tasks: Sequence[Task] | None = None,
        experts: int = 0,
        slot_tables: Mapping[int, Table] | None = None,
        deep_only: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        chosen = {"combiner": combiner, "wide_mode": wide_mode, "head": head}
        for name, value in chosen.items():
            if value not in _CHOICES[name]:
                raise ValueError(f"`{name}` must be one of {_CHOICES[name]}, but is {value!r}.")
        policy = kwargs.get("dtype")
        deep = SlotEmbedding(
            table, combiner, cvm, slots, slot_tables, deep_only, name="deep", dtype=policy
        )
        wide = None
        if wide_table is not None:
            if deep.deep_only:
                raise ValueError("With a `wide_table`, choose its slots by the input `wide_ids`.")
            wide = SlotEmbedding(wide_table, combiner, False, slots, name="wide", dtype="float32")
            if (
                any(t.wide for t in (table, wide_table, *deep.slot_tables.values()))
                or wide_table.dim != 1
            ):
                raise ValueError("A `wide_table` has dim=1, and then neither table has wide=True.")
        elif self._NEEDS_WIDE and not table.wide:
            raise ValueError(
                f"There is no wide part. Make Table('{table.name}', ..., wide=True), or pass a "
                "`wide_table` with dim=1."
            )
        listed = None if tasks is None else as_tasks(tasks)
        options = TowerOptions(dropout, batch_norm, listed, experts, wide_mode, head)
        own = {name: kwargs.pop(name) for name in self._TOWER_ARGUMENTS if name in kwargs}
        super().__init__(
            Embed(deep, wide, features, self._NEEDS_VECTORS, name="embed"),
            self._TOWER(tower, options, normalization, **own, name="tower", dtype=policy),
            device=device,
            **kwargs,
        )
        self._options = {"combiner": combiner, "cvm": cvm, "slots": slots, **own}

    @property
    def tasks(self) -> tuple[Task, ...] | None:
        return self.tower.options.tasks

    def _click_from_label(self, y: Any) -> Any:
        if self.tasks and isinstance(y, tf.Tensor):
            binary = [i for i, task in enumerate(self.tasks) if task.kind == "binary"]
            labels = tf.cast(y[:, None] if y.shape.rank == 1 else y, tf.float32)
            return labels[:, binary[0]] if binary else tf.zeros_like(labels[:, 0])
        two_way = self.tower.options.head == "softmax"
        one_hot = two_way and isinstance(y, tf.Tensor) and y.shape[1:] == [2]
        return super()._click_from_label(y[:, 1] if one_hot else y)

    def get_config(self) -> dict[str, Any]:
        embed, tower, serialize = self.embed, self.tower, keras.saving.serialize_keras_object
        places: dict[Table, list[int]] = {}
        for place, table in embed.deep.slot_tables.items():
            places.setdefault(table, []).append(place)
        return {
            **keras.Layer.get_config(self),
            **self._sources_config(),
            **self._options,
            **asdict(tower.options),
            "tasks": self.tasks and list(map(asdict, self.tasks)),
            "table": table_config.describe(embed.deep),
            "wide_table": embed.wide and table_config.describe(embed.wide),
            "slot_tables": [
                {"slots": slots, "table": table_config.describe(embed.deep, table)}
                for table, slots in places.items()
            ],
            "deep_only": list(embed.deep.deep_only),
            "tower": serialize(tower.hidden[0]) if tower.sizes is None else list(tower.sizes),
            "normalization": tower.normalization and serialize(tower.normalization),
            "features": embed.features and serialize(embed.features),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> "RankingModel":
        config = dict(config)
        for name in ("table", "wide_table"):
            config[name] = config[name] and table_config.revive(config[name])
        others = [
            (e["slots"], table_config.revive(e["table"])) for e in config.get("slot_tables", ())
        ]
        config["slot_tables"] = {place: table for slots, table in others for place in slots}
        for name in config.keys() & {"tower", "features", "normalization"}:
            config[name] = keras.saving.deserialize_keras_object(config[name], custom_objects)
        return cls(**config)
