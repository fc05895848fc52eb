"""Sums over the workers that `synchronous_strategy` has connected. See cc/socket/all_reduce.h."""

from collections.abc import Sequence

import tensorflow as tf

from tf_ps import _native
from tf_ps.graph import replicas
from tf_ps.graph.placement import on_cpu
from tf_ps.ops.library import native_ops

_OPS = {
    tf.float32: native_ops.tf_ps_all_reduce_float,
    tf.float64: native_ops.tf_ps_all_reduce_double,
    tf.int64: native_ops.tf_ps_all_reduce_int64,
}


def spans(strategy: tf.distribute.Strategy) -> bool:
    return replicas.workers_of(strategy).size > 1 and _native.has_all_reduce()


def summed(own: tf.Tensor) -> tf.Tensor:
    with on_cpu():
        return _OPS[own.dtype](own)


def summed_gradients(gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Over all replicas of any synchronous strategy. Those on GPUs are better left to NCCL."""
    strategy = tf.distribute.get_strategy()
    if not (spans(strategy) and _has_one_cpu(strategy) and all(map(_is_dense_float, gradients))):
        return replicas.summed(list(gradients))
    flat = summed(tf.concat([tf.reshape(one, [-1]) for one in gradients], 0))
    pieces = tf.split(flat, [tf.size(one) for one in gradients])
    return [tf.reshape(piece, tf.shape(one)) for piece, one in zip(pieces, gradients, strict=True)]


def _has_one_cpu(strategy: tf.distribute.Strategy) -> bool:
    devices = map(tf.DeviceSpec.from_string, strategy.extended.worker_devices)
    return [device.device_type for device in devices] == ["CPU"]


def _is_dense_float(gradient: object) -> bool:
    return isinstance(gradient, tf.Tensor) and gradient.dtype == tf.float32
