"""An array in a SavedModel that stays in the host's memory wherever the model is loaded."""

from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.client.connection import new_id
from tf_ps.ops.placement import on_cpu


class HostArray(tf.saved_model.experimental.TrackableResource):
    """tf.saved_model.load puts every tf.Variable on the GPU, but a resource where it asks to be.

    The methods with an underscore are those that TensorFlow asks such a class to define.
    """

    def __init__(self, values: NDArray[Any]) -> None:
        super().__init__(device="CPU:0")
        self.shape, self.dtype = values.shape, tf.as_dtype(values.dtype)
        self._name = f"rows_{new_id():x}"
        with on_cpu():
            self._restore_from_tensors({"values": tf.constant(values)})

    def read(self) -> tf.Tensor:
        with on_cpu():
            values = tf.raw_ops.ReadVariableOp(resource=self.resource_handle, dtype=self.dtype)
            return tf.ensure_shape(values, self.shape)

    def gather(self, places: tf.Tensor) -> tf.Tensor:
        # Not ResourceGather, after which each plain read of the variable would copy it.
        with on_cpu():
            return tf.gather(self.read(), places)

    def _create_resource(self) -> tf.Tensor:
        with on_cpu():
            return tf.raw_ops.VarHandleOp(
                dtype=self.dtype, shape=self.shape, shared_name=self._name
            )

    def _destroy_resource(self) -> None:
        with on_cpu():
            tf.raw_ops.DestroyResourceOp(resource=self.resource_handle)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        # Loading calls this too, before there are values, to learn their type.
        with on_cpu():
            has_values = tf.raw_ops.VarIsInitializedOp(resource=self.resource_handle)
            return {"values": tf.cond(has_values, self.read, lambda: tf.zeros([0], self.dtype))}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        with on_cpu():
            values = restored_tensors["values"]
            return tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=values)
