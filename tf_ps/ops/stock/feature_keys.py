"""The 64-bit key of a (column, value) pair, in stock ops so that an export can compute it too.

    key = fingerprint(text of the value) XOR fingerprint(fingerprint(column name))

where `fingerprint` is FarmHash Fingerprint64, as eight little-endian bytes. Stored rows depend on
this function, so it never changes.
"""

from collections.abc import Sequence

import tensorflow as tf

PADDING_KEY = 0


def fingerprint(values: tf.Tensor) -> tf.Tensor:
    """One int64 for each element of `values`."""
    hashes = tf.bitcast(tf.fingerprint(tf.reshape(values, [-1])), tf.int64)
    return tf.reshape(hashes, tf.shape(values))


def column_salts(columns: Sequence[str]) -> tf.Tensor:
    # Hashed twice, or column "a" with value "b" would be column "b" with value "a".
    return fingerprint(fingerprint(tf.constant(list(columns), tf.string)))


def feature_keys(
    values: tf.Tensor, salts: tf.Tensor, mask_value: int | str | None = None
) -> tf.Tensor:
    """Keys for integer or string `values`; `salts` broadcasts against them. Empty is padding."""
    if values.dtype.is_integer:
        values = tf.strings.as_string(values)
    elif values.dtype != tf.string:
        raise TypeError(
            f"Feature values must be integers or strings, but are {values.dtype.name}, in which 7 "
            'and 7.0 differ and large ids are rounded. Declare the input with dtype="int64" or '
            'dtype="string".'
        )
    keys = tf.bitwise.bitwise_xor(fingerprint(values), salts)
    is_present = tf.strings.length(values) > 0
    if mask_value is not None:
        is_present &= tf.not_equal(values, str(mask_value))
    return tf.where(is_present, keys, tf.constant(PADDING_KEY, tf.int64))
