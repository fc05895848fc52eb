"""A model's inputs as TensorFlow specs: remembered, stored, and spelled as plain tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ps.ops.stock.lists import grouped

_KINDS = {"dense": tf.TensorSpec, "ragged": tf.RaggedTensorSpec, "sparse": tf.SparseTensorSpec}
_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor, keras.KerasTensor, np.ndarray)
_RECORD = "_inputs_seen"  # the attribute of a model that this module keeps


def spec_of(value: Any) -> tf.TypeSpec:
    """With any batch size."""
    if isinstance(value, tf.TypeSpec):
        return value
    shape = [None, *value.shape[1:]]
    dtype = tf.as_dtype(value.dtype)
    if isinstance(value, tf.RaggedTensor) or getattr(value, "ragged", False):
        return tf.RaggedTensorSpec(shape, dtype)
    if isinstance(value, tf.SparseTensor) or getattr(value, "sparse", False):
        return tf.SparseTensorSpec(shape, dtype)
    return tf.TensorSpec(shape, dtype)


@dataclass(frozen=True)
class InputRecord:
    """Not a bare structure, which Keras would wrap in containers of its own."""

    specs: Any

    @classmethod
    def of(cls, inputs: Any, earlier: "InputRecord | None") -> "InputRecord | None":
        """What fits both `inputs` and the `earlier` calls."""
        for value in tf.nest.flatten(inputs):
            if not isinstance(value, _TENSORS) or not getattr(value.shape, "rank", True):
                return earlier
        specs = tf.nest.map_structure(spec_of, inputs)
        try:
            return cls(tf.nest.map_structure(_widen, earlier.specs, specs) if earlier else specs)
        except (TypeError, ValueError):  # another structure
            return cls(specs)

    def to_json(self) -> Any:
        return _encode(self.specs)

    @classmethod
    def from_json(cls, fields: Any) -> "InputRecord":
        return cls(_decode(fields))


def _widen(old: tf.TypeSpec, new: tf.TypeSpec) -> tf.TypeSpec:
    if old.shape.rank != new.shape.rank:
        return new
    shape = [a if a == b else None for a, b in zip(old.shape, new.shape, strict=True)]
    # Keras first traces ragged and sparse inputs as dense ones, and ids as float32.
    kind = type(new if isinstance(old, tf.TensorSpec) else old)
    return kind(shape, old.dtype if old.dtype == tf.int64 and new.dtype.is_integer else new.dtype)


def _encode(specs: Any) -> Any:
    if isinstance(specs, Mapping):
        return {"dict": {name: _encode(spec) for name, spec in specs.items()}}
    if isinstance(specs, tuple | list):
        return {"tuple": [_encode(spec) for spec in specs]}
    kind = next(name for name, spec_type in _KINDS.items() if isinstance(specs, spec_type))
    return {kind: [specs.shape.as_list(), specs.dtype.name]}


def _decode(fields: Any) -> Any:
    ((kind, content),) = fields.items()
    if kind == "dict":
        return {name: _decode(spec) for name, spec in content.items()}
    return tuple(map(_decode, content)) if kind == "tuple" else _KINDS[kind](*content)


def plain_specs(name: str, spec: tf.TypeSpec) -> dict[str, tf.TensorSpec]:
    """The tensors that stand for one input in a serving signature."""
    if isinstance(spec, tf.TensorSpec):
        return {name: tf.TensorSpec(spec.shape, spec.dtype)}
    parts = {f"{name}_values": tf.TensorSpec([None], spec.dtype)}
    if isinstance(spec, tf.SparseTensorSpec):
        parts[f"{name}_indices"] = tf.TensorSpec([None, spec.shape.rank], tf.int64)
        parts[f"{name}_dense_shape"] = tf.TensorSpec([spec.shape.rank], tf.int64)
        return parts
    return parts | {key: tf.TensorSpec([None], tf.int64) for key in _splits(name, spec).values()}


def from_plain(
    name: str, spec: tf.TypeSpec, given: Mapping[str, tf.Tensor]
) -> tf.Tensor | tf.RaggedTensor | tf.SparseTensor:
    if isinstance(spec, tf.TensorSpec):
        return given[name]
    value = given[f"{name}_values"]
    if isinstance(spec, tf.SparseTensorSpec):
        value = tf.SparseTensor(given[f"{name}_indices"], value, given[f"{name}_dense_shape"])
        value.set_shape(spec.shape)
        return value
    splits = _splits(name, spec)
    for axis in reversed(range(1, spec.shape.rank)):
        if axis in splits:
            value = tf.RaggedTensor.from_row_splits(value, given[splits[axis]])
        else:
            value = grouped(value, spec.shape[axis], validate=True)
    return value


def _splits(name: str, spec: tf.RaggedTensorSpec) -> dict[int, str]:
    axes = [axis for axis in range(1, spec.shape.rank) if spec.shape[axis] is None]
    return {axis: f"{name}_row_splits" + f"_{axis}" * (len(axes) > 1) for axis in axes}


def note_inputs(model: keras.Model, inputs: Any) -> None:
    setattr(model, _RECORD, InputRecord.of(inputs, inputs_seen(model)))


def inputs_seen(model: keras.Model) -> InputRecord | None:
    return getattr(model, _RECORD, None)


def inputs_of(model: keras.Model) -> Any:
    """Specs or Keras' tensors, in the structure that the model takes. None if unknown."""
    if record := inputs_seen(model):
        return record.specs
    if not getattr(model, "inputs", None):
        return None
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def names_of(inputs: Any) -> list[str]:
    """In the order of `tf.nest.flatten`."""
    flat = tf.nest.flatten(inputs)
    if isinstance(inputs, Mapping) and len(inputs) == len(flat):
        return sorted(inputs)
    unnamed = ["inputs"] if len(flat) == 1 else [f"inputs_{i}" for i in range(len(flat))]
    return [getattr(one, "name", None) or name for one, name in zip(flat, unnamed, strict=True)]
