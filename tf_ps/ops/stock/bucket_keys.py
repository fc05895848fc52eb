"""The key of a number's bucket: the top bits of its float32, XOR its column's salt.

Those bits are a log scale, and unlike a logarithm the same on every processor. Stored rows depend
on this function, so it never changes.
"""

import numpy as np
import tensorflow as tf

MANTISSA_BITS = 23
_MISSING_BUCKET = 1 << 32
_POWERS = np.append(0, 2.0 ** np.arange(-126, 128)).astype(np.float32)  # by a float's exponent


def bucket_keys(numbers: tf.Tensor, missing: tf.Tensor, salts: tf.Tensor, bits: int) -> tf.Tensor:
    """`numbers` are 0.0 where they are zero or `missing`."""
    pattern = tf.cast(tf.bitcast(numbers, tf.int32), tf.int64)
    buckets = tf.bitwise.right_shift(pattern, tf.constant(MANTISSA_BITS - bits, tf.int64))
    buckets = tf.where(missing, tf.constant(_MISSING_BUCKET, tf.int64), buckets)
    return tf.bitwise.bitwise_xor(buckets, salts)


def convertible_bucket_keys(
    numbers: tf.Tensor, missing: tf.Tensor, salts: tf.Tensor, bits: int
) -> tf.Tensor:
    """The same for finite numbers and eager salts, in the ops that ONNX and LiteRT have.

    They have no bitcast, and LiteRT's XOR stops at 32 bits.
    """
    size = tf.where(tf.abs(numbers) < _POWERS[1], 0.0, tf.abs(numbers))
    # A logarithm guesses the exponent, at most one too low, and a comparison decides.
    guess = tf.math.log(tf.maximum(size, _POWERS[1])) / np.log(2) + 126.5
    exponent = tf.minimum(tf.cast(guess, tf.int32), 253)
    exponent += tf.cast(size >= tf.gather(_POWERS, exponent + 1), tf.int32)
    fraction = tf.maximum(size / tf.gather(_POWERS, tf.maximum(exponent, 1)) - 1, 0)
    buckets = exponent * 2**bits + tf.cast(fraction * 2.0**bits, tf.int32)
    is_negative = (numbers < 0) & (size > 0)
    buckets += tf.cast(is_negative, tf.int32) * -(2 ** (8 + bits))

    whole = salts.numpy()
    low = tf.cast(tf.bitwise.bitwise_xor(buckets, whole.astype(np.int32)), tf.int64)
    low += tf.cast(low < 0, tf.int64) * 2**32
    high = whole & -(2**32)
    usual = tf.where(is_negative, high ^ -(2**32), high)
    return tf.where(missing, high ^ _MISSING_BUCKET, usual) + low
