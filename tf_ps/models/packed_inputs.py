"""The sparse part of the ranking models: from packed ids to the tower's input."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_ps.layers.table_layer import Call, call_together
from tf_ps.models.slot_embedding import SlotEmbedding
from tf_ps.models.slot_features import SlotFeatures

_INPUTS = ("ids", "dense", "wide_ids", "id_weights", "wide_id_weights")


class Embed(keras.Layer):
    """Gives "deep" and "wide"; `with_vectors` also "vectors", `[batch, slots, dim]`.

    Its attributes are part of the .keras format.
    """

    def __init__(
        self,
        deep: SlotEmbedding,
        wide: SlotEmbedding | None,
        features: keras.Layer | None,
        with_vectors: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.features, self.deep, self.wide = features, deep, wide
        self._with_vectors = with_vectors
        if isinstance(features, SlotFeatures):
            deep.slot_names = features.columns

    def build(self, input_shape: object) -> None:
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
        vectors = {"vectors": self.deep.vectors_in(deep)} if self._with_vectors else {}
        return {"deep": deep, "wide": wide, **vectors}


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
