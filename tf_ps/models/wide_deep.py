"""Wide&deep."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_ps.layers import table_config
from tf_ps.layers.table_layer import Call, call_together
from tf_ps.models.slot_embedding import SlotEmbedding
from tf_ps.table.table import Table
from tf_ps.training.split_model import SplitModel

_INPUTS = ("ids", "dense", "wide_ids", "id_weights", "wide_id_weights")
_CHOICES = {
    "combiner": ("sum", "mean", "sqrtn", "max"),
    "wide_mode": ("logit", "concat"),
    "head": ("sigmoid", "softmax"),
}


@keras.saving.register_keras_serializable("tf_ps")
class WideDeep(SplitModel):
    """The probability of a click from slots of ids and dense features.

    The input is the ids, a tuple `(ids, dense)`, or a dict:

        ids: `[batch, slots]`; or `[batch, slots, ids]`, dense, ragged or sparse, which is pooled.
        dense: `[batch, features]`, optional.
        wide_ids: Like `ids`, for `wide_table`. By default `ids`.
        id_weights, wide_id_weights: One for each id, optional.

    Args:
        table: For the vectors. With `wide=True` it also serves the wide part, in the same pull.
        wide_table: A separate table with `dim=1` for the wide part.
        tower: The sizes of ReLU layers, or any layer or model on `[batch, features]`.
        combiner: How a slot's ids are pooled.
        cvm: Shows the tower each slot's CVM columns.
        wide_mode: The wide sum is added to the "logit", or joins the last layer's input ("concat").
        head: "sigmoid" gives `[batch, 1]`, and "softmax" gives `[batch, 2]`.
        features: A layer that makes the input above from the model's own, on the CPU.
        slots: Their number, if the ids' shape does not state it. With 1, `[batch, ids]` is pooled.
        device: The tower's, such as "GPU:1". By default a GPU where there is one.
    """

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
        **kwargs: Any,
    ) -> None:
        options = {"combiner": combiner, "wide_mode": wide_mode, "head": head}
        for name, value in options.items():
            if value not in _CHOICES[name]:
                raise ValueError(f"`{name}` must be one of {_CHOICES[name]}, but is {value!r}.")
        policy = kwargs.get("dtype")
        deep = SlotEmbedding(table, combiner, cvm, slots, name="deep", dtype=policy)
        wide = None
        if wide_table is not None:
            wide = SlotEmbedding(wide_table, combiner, False, slots, name="wide", dtype="float32")
            if table.wide or wide_table.wide or wide_table.dim != 1:
                raise ValueError("A `wide_table` has dim=1, and then neither table has wide=True.")
        elif not table.wide:
            raise ValueError(
                f"There is no wide part. Make Table('{table.name}', ..., wide=True), or pass a "
                "`wide_table` with dim=1."
            )
        super().__init__(
            _Embed(deep, wide, features, name="embed"),
            _Tower(tower, wide_mode, head, name="tower", dtype=policy),
            device=device,
            **kwargs,
        )
        self._options = {**options, "cvm": cvm, "slots": slots}

    def _click_from_label(self, y: Any) -> Any:
        one_hot = self.tower.two_way and isinstance(y, tf.Tensor) and y.shape[1:] == [2]
        return super()._click_from_label(y[:, 1] if one_hot else y)

    def get_config(self) -> dict[str, Any]:
        embed, serialize = self.embed, keras.saving.serialize_keras_object
        return {
            **keras.Layer.get_config(self),
            **self._sources_config(),
            **self._options,
            "table": table_config.describe(embed.deep),
            "wide_table": embed.wide and table_config.describe(embed.wide),
            "tower": list(self.tower.sizes)
            if self.tower.sizes is not None
            else serialize(self.tower.hidden[0]),
            "features": embed.features and serialize(embed.features),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> "WideDeep":
        config = dict(config)
        for name in ("table", "wide_table"):
            config[name] = config[name] and table_config.revive(config[name])
        for name in ("tower", "features"):
            config[name] = keras.saving.deserialize_keras_object(config[name], custom_objects)
        return cls(**config)


class _Embed(keras.Layer):
    def __init__(
        self, deep: SlotEmbedding, wide: SlotEmbedding | None, features: Any, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.features, self.deep, self.wide = features, deep, wide

    def build(self, input_shape: Any) -> None:
        """Its layers size themselves when they are called."""

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> dict[str, tf.Tensor]:
        x = _named(inputs if self.features is None else self.features(inputs))
        weights, dense = x.get("id_weights"), x.get("dense")
        if dense is not None and len(dense.shape) != 2:
            raise ValueError(f"`dense` must have shape [batch, features], but has {dense.shape}.")
        calls = [Call(self.deep, [x["ids"]], {"weights": weights, "dense": dense})]
        if self.wide is not None:
            weights = x.get("wide_id_weights", None if "wide_ids" in x else weights)
            calls.append(Call(self.wide, [x.get("wide_ids", x["ids"])], {"weights": weights}))
        elif "wide_ids" in x or "wide_id_weights" in x:
            raise ValueError("`wide_ids` and `wide_id_weights` need a `wide_table`.")
        (deep, wide), *apart = call_together(calls, training)
        if apart:
            wide = tf.reduce_sum(apart[0][0], 1, keepdims=True)
        return {"deep": deep, "wide": wide}


def _named(inputs: Any) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        values = inputs if isinstance(inputs, tuple | list) else [inputs]
        if len(values) > 2:
            raise ValueError(f"A tuple is (ids, dense). Give more inputs as a dict of {_INPUTS}.")
        return dict(zip(_INPUTS, values, strict=False))
    if "ids" not in inputs or set(inputs) - {*_INPUTS, "show", "click", "text"}:
        raise ValueError(
            f"The inputs must be 'ids' and any of {_INPUTS[1:]}, not {sorted(inputs)}."
        )
    return inputs


class _Tower(keras.Layer):
    def __init__(self, tower: Any, wide_mode: str, head: str, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.sizes = None if isinstance(tower, keras.Layer) else tuple(tower)
        self.hidden = [tower]
        if self.sizes is not None:
            self.hidden = [
                keras.layers.Dense(size, "relu", dtype=self.dtype_policy, name=f"hidden_{i}")
                for i, size in enumerate(self.sizes)
            ]
        self.joins_wide, self.two_way = wide_mode == "concat", head == "softmax"
        self.logits = keras.layers.Dense(1 + self.two_way, dtype="float32", name="logits")

    def build(self, input_shape: Any) -> None:
        """Its layers size themselves when they are called."""

    @tf.autograph.experimental.do_not_convert
    def call(self, activations: Mapping[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        x, wide = activations["deep"], activations["wide"]
        for layer in self.hidden:
            x = layer(x, training=training)
        if self.joins_wide:
            logits = self.logits(tf.concat([tf.cast(x, tf.float32), wide], 1))
        else:
            logits = self.logits(x) + (tf.pad(wide, [[0, 0], [1, 0]]) if self.two_way else wide)
        return (keras.activations.softmax if self.two_way else keras.activations.sigmoid)(logits)
