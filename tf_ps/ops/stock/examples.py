"""Features of serialised `tf.train.Example`s.

Not `tf.io.parse_example`, which takes one type for each feature. In tf_ps the id 7 and the text "7"
are one value, so a model does not know which of them its logs had.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

_LISTS = {
    "bytes_list": ("BytesList", tf.string),
    "float_list": ("FloatList", tf.float32),
    "int64_list": ("Int64List", tf.int64),
}


def parse(examples: tf.Tensor, specs: Mapping[str, tf.TypeSpec]) -> dict[str, Any]:
    """Each spec is dense and of a known shape, or `[batch, None]` and of any kind."""
    has_lists = _decode(examples, "SequenceExample", ["feature_lists"])[0] > 0
    with _unless(has_lists, "A SequenceExample was given. Write its lists as features."):
        # Read as lists of bytes, since Examples that were concatenated have several `features`.
        features = tf.strings.reduce_join(_decode(examples, "BytesList", ["value"])[1][0], 1)
    entries = _decode(features, "BytesList", ["value"])[1][0]
    keys, values = (
        each[..., 0] for each in _decode(entries, "Features.FeatureEntry", ["key", "value"])[1]
    )
    values, places = tf.pad(values, [[0, 0], [1, 0]]), tf.range(tf.shape(keys)[1]) + 1
    parsed = {}
    for name, spec in specs.items():
        last = tf.reduce_max(tf.where(tf.equal(keys, name), places, 0), 1)
        lists = _lists_in(tf.gather(values, last, batch_dims=1), name, spec.dtype)
        parsed[name] = _shaped(lists, name, spec)
    return parsed


def filled(lists: tf.RaggedTensor, name: str, shape: tf.TensorShape, absent: Any = None) -> Any:
    """A dense `[batch, *shape]`. Without `absent`, every example must have the feature."""
    size, lengths = shape.num_elements(), lists.row_lengths()
    is_wrong = tf.not_equal(lengths, size) & ((lengths > 0) | (absent is None))
    with _unless(is_wrong, f"The feature `{name}` must have {size} value{'s' * (size != 1)}."):
        return tf.reshape(lists.to_tensor(absent, shape=[None, size]), [-1, *shape])


def _shaped(lists: tf.RaggedTensor, name: str, spec: tf.TypeSpec) -> Any:
    if isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined():
        return filled(lists, name, spec.shape[1:])
    if spec.shape[1:].as_list() != [None]:
        raise ValueError(
            f"An Example holds one flat list for each feature, so it cannot give {name!r}, which "
            f"has the shape {spec.shape}."
        )
    if isinstance(spec, tf.TensorSpec):
        lengths = lists.row_lengths()
        message = f"The feature `{name}` must have as many values in each example."
        with _unless(tf.not_equal(lengths, lengths[:1]), message):
            return tf.identity(lists.to_tensor())
    return lists.to_sparse() if isinstance(spec, tf.SparseTensorSpec) else lists


def _lists_in(features: tf.Tensor, name: str, dtype: tf.DType) -> tf.RaggedTensor:
    """Integers may stand for text and for floats."""
    if dtype.is_integer and dtype.size < 8:
        raise ValueError(f"An Example's integers are int64, but {name!r} is {dtype.name}.")
    kinds = {}
    messages = _decode(features, "Feature", list(_LISTS))[1]
    for (kind, (message, held)), each in zip(_LISTS.items(), messages, strict=True):
        sizes, (values,) = _decode(each[:, 0], message, ["value"], held)
        kinds[kind] = tf.RaggedTensor.from_tensor(values, sizes[:, 0])
    convert = tf.strings.as_string if dtype == tf.string else lambda ids: tf.cast(ids, dtype)
    parts, allowed = [convert(kinds.pop("int64_list"))], ["an int64_list"]
    if not dtype.is_integer:
        own = "bytes_list" if dtype == tf.string else "float_list"
        parts, allowed = [*parts, tf.cast(kinds.pop(own), dtype)], [f"a {own}", *allowed]
    has_others = tf.stack([tf.size(each.values) > 0 for each in kinds.values()])
    with _unless(has_others, f"The feature `{name}` must be {' or '.join(allowed)}."):
        lists = tf.concat(parts, axis=1)
        return lists.with_values(tf.identity(lists.values))


def _decode(
    messages: tf.Tensor, kind: str, fields: list[str], dtype: tf.DType = tf.string
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """How many values each field has, and the values, padded along a new last axis."""
    return tf.io.decode_proto(messages, f"tensorflow.{kind}", fields, [dtype] * len(fields))


def _unless(is_wrong: tf.Tensor, message: str) -> Any:
    check = tf.raw_ops.Assert(condition=~tf.reduce_any(is_wrong), data=[message])
    return tf.control_dependencies([] if check is None else [check])
