"""The inputs of any Keras model, by their names, types and shapes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.data.examples import offsets_of
from tf_ps.data.io.python_values import EXACT_IN_FLOAT
from tf_ps.data.progress import quote
from tf_ps.serving import signatures
from tf_ps.serving.server.inputs.inputs import Inputs
from tf_ps.serving.server.query import Query, Refusal, gather
from tf_ps.serving.server.tensors import info_of


class KerasInputs(Inputs):
    def __init__(self, model: keras.Model) -> None:
        declared = signatures.inputs_of(model)
        if declared is None:
            raise ValueError(
                f"The inputs of '{model.name}' are not known. Make it a tf_ps.Model, or a "
                "functional model with keras.Input, and save it again."
            )
        self._nest = keras.tree.map_structure(signatures.spec_of, declared)
        flat = tf.nest.flatten(self._nest)
        self._given = dict(zip(signatures.names_of(declared), flat, strict=True))
        self.features = {name: info_of(spec) for name, spec in self._given.items()}
        self.specs = {
            key: plain
            for place, spec in enumerate(flat)
            for key, plain in signatures.plain_specs(f"x{place}", _as_sent(spec)).items()
        }

    def tensors(self, queries: Sequence[Query]) -> dict[str, tf.Tensor]:
        tensors = {}
        for place, (name, spec) in enumerate(self._given.items()):
            try:
                arrays = _arrays(*gather(queries, name), _as_sent(spec))
            except ValueError as error:
                raise Refusal(f"The feature {quote(name)} {error}.") from None
            keys = signatures.plain_specs(f"x{place}", _as_sent(spec))
            for (key, plain), array in zip(keys.items(), arrays, strict=True):
                tensors[key] = tf.convert_to_tensor(array, plain.dtype)
        return tensors

    def for_model(self, tensors: Mapping[str, tf.Tensor]) -> Any:
        values = []
        for place, spec in enumerate(self._given.values()):
            value = signatures.from_plain(f"x{place}", _as_sent(spec), tensors)
            if isinstance(spec, tf.SparseTensorSpec):
                value = value.to_sparse()
                sizes = [size or value.dense_shape[axis] for axis, size in enumerate(spec.shape)]
                value = tf.sparse.reset_shape(value, tf.stack(sizes))
                value.set_shape(spec.shape)
            values.append(value)
        return tf.nest.pack_sequence_as(self._nest, values)

    def example(self) -> Query:
        def blank(spec: tf.TypeSpec) -> Any:
            return np.zeros([size or 1 for size in spec.shape[1:]], int).tolist()

        return Query(2, {}, {name: blank(spec) for name, spec in self._given.items()})


def _as_sent(spec: tf.TypeSpec) -> tf.TypeSpec:
    """A sparse input comes as lists of any length, like a ragged one."""
    is_sparse = isinstance(spec, tf.SparseTensorSpec)
    return tf.RaggedTensorSpec([None] * spec.shape.rank, spec.dtype) if is_sparse else spec


def _arrays(values: list[Any], repeats: list[int] | None, spec: tf.TypeSpec) -> list[NDArray[Any]]:
    """In the order of `plain_specs`."""
    is_ragged = isinstance(spec, tf.RaggedTensorSpec)
    if is_ragged and repeats:
        values = list(itertools.chain.from_iterable(map(itertools.repeat, values, repeats)))
    shape, splits = [len(values)], []
    for size in spec.shape[1:]:
        lists = [each if type(each) is list else [] if each is None else [each] for each in values]
        lengths = list(map(len, lists))
        shape.append(size or max(lengths, default=0))
        if is_ragged and size is None:
            splits.append(offsets_of(np.array(lengths, np.int64)))
        elif other := set(lengths) - {shape[-1]}:
            raise ValueError(f"needs {shape[-1]} values in each list, but one has {min(other)}")
        values = list(itertools.chain.from_iterable(lists))
    leaves = _leaves(values, spec.dtype)
    if is_ragged:
        return [leaves, *splits]
    return [np.repeat(leaves.reshape(shape), repeats or 1, axis=0)]


def _leaves(values: list[Any], dtype: tf.DType) -> NDArray[Any]:
    kinds = set(map(type, values))
    if kinds & {list, dict}:
        raise ValueError("has a list or an object where one value belongs")
    if dtype == tf.string:
        return np.array(values if kinds == {str} else list(map(_text, values)), object)
    if dtype.is_integer:
        whole = values if kinds == {int} else list(map(_whole, values))
        # Keys have 64 bits, and may be written with or without a sign.
        bottom, top = (-(2**63), 2**64 - 1) if dtype.size == 8 else (dtype.min, dtype.max)
        least, most = min(whole, default=0), max(whole, default=0)
        if least < bottom or most > top:
            raise ValueError(f"has a number that does not fit {dtype.name}")
        bits = whole if most < 2**63 else [value - (value >= 2**63) * 2**64 for value in whole]
        return np.array(bits, np.int64).astype(dtype.as_numpy_dtype, copy=False)
    allowed = {bool} if dtype.is_bool else {bool, int, float, type(None)}
    if not kinds <= allowed:
        wrong = next(value for value in values if type(value) not in allowed)
        raise ValueError(f"must be {dtype.name}, but has {quote(str(wrong))}")
    try:
        with np.errstate(over="raise"):
            return np.array(values, np.float64).astype(dtype.as_numpy_dtype)
    except (FloatingPointError, OverflowError):
        raise ValueError(f"has a number that does not fit {dtype.name}") from None


def _text(value: object) -> str | bytes:
    if isinstance(value, str | bytes):
        return value
    return "" if value is None else str(_whole(value))


def _whole(value: Any) -> int:
    is_exact = type(value) is float and value.is_integer() and abs(value) < EXACT_IN_FLOAT
    is_digits = type(value) is str and re.fullmatch(r"-?[0-9]{1,20}", value)
    if not (type(value) is int or is_exact or is_digits):
        shown = "null" if value is None else quote(str(value))
        raise ValueError(f"has {shown}, which is no exact whole number")
    return int(value)
