"""A model with a cut between its tables and its tower."""

from typing import Any

import keras
import tensorflow as tf

from tf_ps.layers.table_layer import table_layers
from tf_ps.ops.placement import on_cpu
from tf_ps.training.model import Model


@keras.saving.register_keras_serializable("tf_ps")
class SplitModel(Model):
    """`tower(embed(inputs))`.

    Args:
        embed: A layer or model from the inputs to dense activations. It runs on the CPU.
        tower: A layer or model from those to the outputs, without tables. It runs on TensorFlow's
            default device, and can be exported alone.
    """

    def __init__(self, embed: keras.Layer, tower: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if table_layers(tower):
            raise ValueError(f"The tower '{tower.name}' has a table in it. Move that to `embed`.")
        self.embed, self.tower = embed, tower

    def build(self, input_shape: Any) -> None:
        """The halves size themselves when they are called: shapes alone would lose the dtypes."""

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        with on_cpu():
            activations = self.embed(inputs, training=training)
        return self.tower(activations, training=training)

    def get_config(self) -> dict[str, Any]:
        return {
            **keras.Layer.get_config(self),
            **self._sources_config(),
            "embed": keras.saving.serialize_keras_object(self.embed),
            "tower": keras.saving.serialize_keras_object(self.tower),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SplitModel":
        halves = {
            name: keras.saving.deserialize_keras_object(config[name], custom_objects)
            for name in ("embed", "tower")
        }
        return cls(**{**config, **halves})
