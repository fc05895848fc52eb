"""A model with a stated split between its tables and its tower."""

from typing import Any

import keras
import tensorflow as tf

from tf_ps.graph.placement import find_device, on, on_cpu, short_name
from tf_ps.jobs.job import current_job
from tf_ps.layers.table_layer import table_layers
from tf_ps.training.model import Model
from tf_ps.training.split import Split, call_with_one_lookup, overrides, stops_at_the_split


@keras.saving.register_keras_serializable("tf_ps")
class SplitModel(Model):
    """A model in two parts, `tower(embed(inputs))`: lookups on the CPU, and the tower on a GPU.

    `compile(jit_compile=True)` has XLA compile the tower alone, for training.

    Args:
        embed: A layer or model from the inputs to dense activations. It runs on the CPU, forward
            and backward.
        tower: A layer or model from those to the outputs, without tables. It can be exported alone.
        device: The tower's, such as "GPU:1". By default TensorFlow's: a GPU where there is one. It
            is not saved with the model.
        **kwargs: Those of `tf_ps.Model`.

    Raises:
        ValueError: The tower has a table in it, or there is no such device.

    Examples:
        >>> embed = tf_ps.layers.SparseEmbedding(tf_ps.Table("ads", dim=4), "sum")
        >>> model = tf_ps.SplitModel(embed, keras.layers.Dense(1, "sigmoid"))
        >>> model(np.array([[7, 9], [8, 0]])).shape
        TensorShape([2, 1])
    """

    def __init__(
        self, embed: keras.Layer, tower: keras.Layer, *, device: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if table_layers(tower):
            raise ValueError(f"The tower '{tower.name}' has a table in it. Move that to `embed`.")
        self.embed, self.tower = embed, tower
        self._tower_device = None if device is None else _device_for(tower, device)

    @property
    def tower_device(self) -> str | None:
        """The device that was named for the tower, as tf.device takes it."""
        return self._tower_device

    def _split(self) -> Split | None:
        if overrides(self, "call"):
            return None
        return Split(self._call_tower, [self.embed], [self.tower], self.tower_device)

    def _keras_step(self, data: Any) -> Any:
        with on(self.tower_device):
            return super()._keras_step(data)

    def build(self, input_shape: object) -> None:
        """The parts size themselves when they are called: shapes alone would lose the dtypes."""

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        with on_cpu():
            activations = call_with_one_lookup(self.embed, inputs, training)
        if stops_at_the_split(self):
            return activations
        with on(self.tower_device):
            return self._call_tower(activations, training)

    def _call_tower(self, activations: Any, training: bool | None) -> Any:
        return self.tower(activations, training=training)

    def get_config(self) -> dict[str, Any]:
        return {
            **keras.Layer.get_config(self),
            **self._sources_config(),
            "embed": keras.saving.serialize_keras_object(self.embed),
            "tower": keras.saving.serialize_keras_object(self.tower),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> "SplitModel":
        parts = {
            name: keras.saving.deserialize_keras_object(config[name], custom_objects)
            for name in ("embed", "tower")
        }
        return cls(**{**config, **parts})


def _device_for(tower: keras.Layer, name: str) -> str | None:
    if (job := current_job()).heter_workers and job.role == "worker":
        return None  # the name is for the heterogeneous worker, which runs the same script
    device = find_device(name)
    if tf.distribute.has_strategy():
        raise ValueError("A tf.distribute strategy places the tower itself. Leave `device` out.")
    for weight in tower.weights:
        if (found := short_name(weight.value.device)) != device:
            raise ValueError(
                f"The tower is to run on {device[1:]}, but its weight '{weight.path}' was made on "
                f'{found[1:]}. Make the tower within `with tf.device("{device}")`.'
            )
    return device
