"""The Push op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ps.ops.ids import size_of_axis, splits_by, values_of
from tf_ps.ops.library import native_ops
from tf_ps.ops.placement import on_cpu, order_of
from tf_ps.ops.pulling import Pulled
from tf_ps.ops.replicas import Workers, is_coordinated
from tf_ps.table.table import Table

# A persistent tape asks for the gradient of every float that a branch or a nested function makes.
tf.no_gradient("TfPsCountKeys")


class Contribution(NamedTuple):
    """One pull's part in an update, in the order of the op's inputs."""

    keys: tf.Tensor
    gradients: tf.Tensor
    counts: tf.Tensor
    examples: tf.Tensor
    epoch: tf.Tensor
    slots: Any = ()  # int32: one for each key, or none to leave the rows' slots as they are


def count_keys(pulled: Pulled, show: Any, click: Any, strict: bool = True) -> tf.Tensor:
    """`[n, 2]`: for each key, the sums of its examples' shows and clicks."""
    return native_ops.tf_ps_count_keys(
        pulled.keys,
        values_of(pulled.index),
        splits_by(pulled.index, 1),
        tf.cast(1.0 if show is None else show, tf.float32),
        tf.cast(0.0 if click is None else click, tf.float32),
        strict=strict,
    )


def examples_in(pulled: Pulled) -> Any:
    return size_of_axis(pulled.index, 0) if pulled.index.shape.rank else 1


@tf.autograph.experimental.do_not_convert
def push(
    pulled: Pulled, gradients: Any, *, show: Any = None, click: Any = None, examples: Any = None
) -> None:
    """Queues one update of the pulled keys.

    Args:
        gradients: For `pulled.rows`.
        show: One value, or one for each example. By default 1.
        click: Likewise. By default 0.
        examples: How many examples the loss is the mean of, by which ShowAdagrad recovers their
            sum. By default the batch size; 1 for a summed loss.
    """
    if gradients is None:
        raise ValueError("`gradients` is None. Call tape.watch(pulled.rows) before using them.")
    with on_cpu():
        part = Contribution(
            pulled.keys,
            tf.cast(tf.convert_to_tensor(gradients), tf.float32),
            count_keys(pulled, show, click),
            tf.cast(examples_in(pulled) if examples is None else examples, tf.float32),
            pulled.epoch,
        )
    push_all(pulled.table, [part])


def push_all(
    table: Table,
    parts: Sequence[Contribution],
    loss_scale: Any = None,
    step_is_finite: Any = True,
    workers: Workers | None = None,
) -> tf.Tensor:
    """One update from all `parts`. With a `loss_scale`, one that is not finite only counts.

    With `workers`, it is this process's part of an update that the servers sum.
    """
    table._check_writable()
    handle = table._handle
    # Then any worker may run the next step, or the coordinator save, and must see this one.
    elsewhere = is_coordinated(tf.distribute.get_strategy())
    attributes, schedules = handle.op_attributes(by_value=elsewhere), handle.schedule_numbers()
    with on_cpu():
        # The op takes a plain rate from the table, so that it can be set without a new trace.
        step = native_ops.tf_ps_steps(order_of(table), **attributes) if any(schedules) else None
        rates = [
            tf.cast(rule.learning_rate(step), tf.float32) if callable(rule.learning_rate) else 0.0
            for rule in handle.rules()
        ]
        return native_ops.tf_ps_push(
            order_of(table),
            rates,
            tf.cast(1.0 if loss_scale is None else loss_scale, tf.float32),
            step_is_finite,
            *map(list, zip(*parts, strict=True)),
            schedule=schedules[0],
            wide_schedule=schedules[1],
            loss_scaled=loss_scale is not None,
            wait=elsewhere,
            **(workers or Workers())._asdict(),
            **attributes,
        )


def is_finite(gradients: tf.Tensor) -> tf.Tensor:
    # Reductions make no copy of the gradients, and on the CPU they pass a NaN on.
    with on_cpu():
        return (tf.reduce_max(gradients) <= 1e18) & (tf.reduce_min(gradients) >= -1e18)
