"""Prepares raw numbers for a wide&deep model."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_ps.ops.stock import frozen
from tf_ps.ops.stock.bucket_keys import MANTISSA_BITS, bucket_keys, convertible_bucket_keys
from tf_ps.ops.stock.feature_keys import column_salts


@keras.saving.register_keras_serializable(package="tf_ps")
class NumericFeatures(keras.layers.Layer):
    """Scales the numbers of a batch from `read`, and adds a slot of buckets for each column.

    `dense` becomes sign(x) * log(1 + |x|), and 0 where x is missing. A bucket is a range on a log
    scale; zero and missing have buckets of their own. A slot of `floats` is first averaged into one
    more column of `dense`. Other entries pass through.

    Args:
        columns: `layout.dense + layout.floats`. The names keep the columns' buckets apart.
        bits: Each doubling has `2 ** bits` buckets: with 1, they start at 1, 1.5, 2, 3, 4, 6, ...

    Returns:
        The batch's dict, with `dense` scaled, and one more slot in `ids` for each column.

    Raises:
        ValueError: `columns` is not a list of names, or `bits` is out of range.

    Examples:
        >>> layer = tf_ps.data.NumericFeatures(["price"])
        >>> layer({"ids": np.array([[7, 9]]), "dense": np.array([[2.5]])})["ids"].shape
        TensorShape([1, 3])
    """

    def __init__(self, columns: Sequence[str], bits: int = 1, **kwargs: Any) -> None:
        # Half precision would move values into other buckets.
        super().__init__(**{**kwargs, "dtype": "float32"})
        if isinstance(columns, str) or not 0 <= bits <= MANTISSA_BITS:
            raise ValueError(
                f"`columns` must be a list of names and `bits` from 0 to {MANTISSA_BITS}, but "
                f"they are {columns!r} and {bits}."
            )
        self.columns, self.bits = tuple(columns), bits
        self.supports_jit = False

    def call(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self._check(inputs)
        outputs = dict(inputs)
        if not self.columns:
            return outputs
        parts = [tf.cast(outputs.pop("dense"), tf.float32)] if "dense" in outputs else []
        if "floats" in outputs:
            means = tf.reduce_mean(outputs.pop("floats").values, axis=1)
            parts.append(
                tf.reshape(means, [-1, len(self.columns) - sum(p.shape[1] for p in parts)])
            )
        numbers = tf.concat(parts, axis=1)
        missing = tf.math.is_nan(numbers)
        # On its own: tf2onnx multiplies by any other condition, which would keep the NaN.
        numbers = tf.where(missing, 0.0, numbers)
        numbers = tf.where(tf.equal(numbers, 0), 0.0, numbers)  # of -0.0
        outputs["dense"] = tf.sign(numbers) * frozen.log1p(tf.abs(numbers))
        outputs["ids"] = _append_slots(inputs["ids"], self._bucket_keys(numbers, missing))
        if "id_weights" in inputs:
            outputs["id_weights"] = _append_slots(inputs["id_weights"], tf.ones_like(numbers))
        return outputs

    def compute_output_spec(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self._check(inputs)
        outputs = {name: each for name, each in inputs.items() if name != "floats"}
        added = len(self.columns)
        for name, each in outputs.items():
            shape = list(each.shape)
            if name in ("ids", "id_weights"):
                shape[1] += added
            outputs[name] = keras.KerasTensor(shape, each.dtype, ragged=each.ragged)
        if added:
            outputs["dense"] = keras.KerasTensor([inputs["ids"].shape[0], added], "float32")
        return outputs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "columns": list(self.columns), "bits": self.bits}

    def _check(self, inputs: Mapping[str, Any]) -> None:
        widths = [inputs[name].shape[1] for name in ("dense", "floats") if name in inputs]
        if None not in widths and sum(widths) != len(self.columns):
            raise ValueError(
                f"NumericFeatures has {len(self.columns)} column names, but `dense` and `floats` "
                f"have {sum(widths)} columns. Pass layout.dense + layout.floats."
            )

    def _bucket_keys(self, numbers: tf.Tensor, missing: tf.Tensor) -> tf.Tensor:
        if not frozen.is_exporting():
            return bucket_keys(numbers, missing, column_salts(self.columns), self.bits)
        with tf.init_scope():
            salts = column_salts(self.columns)
        return convertible_bucket_keys(numbers, missing, salts, self.bits)


def _append_slots(
    slots: tf.Tensor | tf.RaggedTensor, extra: tf.Tensor
) -> tf.Tensor | tf.RaggedTensor:
    """Adds a slot of one value for each column of `extra`."""
    if not isinstance(slots, tf.RaggedTensor):
        return tf.concat([slots, extra], axis=1)
    rows, added = slots.nrows(tf.int64), extra.shape[1]
    slots = slots.with_row_splits_dtype(tf.int64)
    count = slots.shape[1] or tf.reduce_max(tf.concat([slots.row_lengths(), [0]], 0))
    lengths = tf.reshape(slots.values.row_lengths(), [rows, count])
    lengths = tf.concat([lengths, tf.ones_like(extra, tf.int64)], axis=1)
    values = (_gathered if frozen.is_exporting() else _stitched)(slots, extra)
    lists = tf.RaggedTensor.from_row_lengths(values, tf.reshape(lengths, [-1]), validate=False)
    return tf.RaggedTensor.from_uniform_row_length(lists, count + added, rows, validate=False)


def _stitched(slots: tf.RaggedTensor, extra: tf.Tensor) -> tf.Tensor:
    """Each example's values, and then its extra ones.

    Several times faster than tf.concat, which gathers ragged rows twice.
    """
    rows, added, by_example = slots.nrows(), extra.shape[1], slots.merge_dims(1, 2)
    old = tf.range(tf.size(slots.flat_values, tf.int64)) + by_example.value_rowids() * added
    new = by_example.row_limits()[:, None] + tf.reshape(tf.range(rows * added), [-1, added])
    return tf.dynamic_stitch(
        [tf.cast(old, tf.int32), tf.cast(new, tf.int32)], [slots.flat_values, extra]
    )


def _gathered(slots: tf.RaggedTensor, extra: tf.Tensor) -> tf.Tensor:
    """The same, slower, in ops that ONNX and LiteRT have."""
    added, old = extra.shape[1], slots.flat_values
    bounds = tf.gather(slots.values.row_splits, slots.row_splits)
    owners = tf.repeat(tf.range(slots.nrows()), bounds[1:] - bounds[:-1] + added)
    sources = tf.range(tf.size(owners, tf.int64)) - owners * added
    ends = tf.gather(bounds[1:], owners)
    in_extra = tf.size(old, tf.int64) + owners * added + sources - ends
    both = tf.concat([old, tf.reshape(extra, [-1])], 0)
    return tf.gather(both, tf.where(sources < ends, sources, in_extra))
