"""An array in a SavedModel that stays in the host's memory wherever the model is loaded."""

import mmap
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike, NDArray

from tf_ps.graph.placement import on_cpu


class GrowingArray:
    """Its pages are remapped as it grows, not copied, and are aligned as TensorFlow needs."""

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self.row_shape, self._dtype, self._rows = row_shape, np.dtype(dtype), 0
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)

    def __len__(self) -> int:
        return self._rows

    def add(self, rows: NDArray[Any]) -> None:
        rows = np.ascontiguousarray(rows, self._dtype)
        if (end := self._memory.tell() + rows.nbytes) > len(self._memory):
            self._memory.resize(end)
        self._memory.write(rows.data)
        self._rows += len(rows)

    def array(self) -> NDArray[Any]:
        return np.ndarray((self._rows, *self.row_shape), self._dtype, self._memory)


class HostArray(tf.Module):
    """A variable of int32, whatever the values are. It shares the memory of its `source`.

    tf.saved_model.load puts a variable of any other type on the GPU, and converters to ONNX freeze
    no other resource than a variable.
    """

    def __init__(self, source: GrowingArray) -> None:
        super().__init__()
        values = source.array()
        self.shape, self.dtype = values.shape, tf.as_dtype(values.dtype)
        words = (values if values.itemsize == 4 else values[..., None]).view(np.int32)
        with on_cpu():
            uncopied = tf.experimental.dlpack.from_dlpack(words.__dlpack__())
            self.words = tf.Variable(uncopied, trainable=False)

    def read(self) -> tf.Tensor:
        """Nothing is copied."""
        with on_cpu():
            return tf.bitcast(self.words.read_value(), self.dtype)
