"""Sums over the workers that `synchronous_strategy` has connected. See cc/socket/all_reduce.h."""

from collections.abc import Sequence

import tensorflow as tf

from tf_ps import _native
from tf_ps.ops.library import native_ops
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.replicas import workers_of

_OPS = {
    tf.float32: native_ops.tf_ps_all_reduce_float,
    tf.float64: native_ops.tf_ps_all_reduce_double,
    tf.int64: native_ops.tf_ps_all_reduce_int64,
}


def spans(strategy: tf.distribute.Strategy) -> bool:
    return workers_of(strategy).size > 1 and _native.has_all_reduce()


def summed(own: tf.Tensor) -> tf.Tensor:
    with on_cpu():
        return _OPS[own.dtype](own)


def takes(gradients: Sequence[object]) -> bool:
    """In a replica. Those on GPUs are better left to NCCL."""
    strategy = tf.distribute.get_strategy()
    return (
        spans(strategy)
        and [tf.DeviceSpec.from_string(d).device_type for d in strategy.extended.worker_devices]
        == ["CPU"]
        and all(isinstance(one, tf.Tensor) and one.dtype == tf.float32 for one in gradients)
    )


def summed_together(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    flat = summed(tf.concat([tf.reshape(one, [-1]) for one in tensors], 0))
    pieces = tf.split(flat, [tf.size(one) for one in tensors])
    return [tf.reshape(piece, tf.shape(one)) for piece, one in zip(pieces, tensors, strict=True)]
