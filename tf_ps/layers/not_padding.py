"""The mask of an unpooled embedding."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ps.graph.ids import Ids, as_ids


@keras.saving.register_keras_serializable("tf_ps")
class NotPadding(keras.Operation):
    """An operation, because older versions of Keras make a mask part of a functional model."""

    def __init__(self, padding_id: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self.padding_id = padding_id

    def call(self, ids: Ids) -> tf.Tensor:
        return tf.not_equal(as_ids(ids), np.uint64(self.padding_id).astype(np.int64))

    def compute_output_spec(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(ids.shape, "bool")

    def get_config(self) -> dict[str, Any]:
        return {"padding_id": self.padding_id, "name": self.name}
