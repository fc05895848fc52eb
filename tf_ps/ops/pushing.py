"""The Push op."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ps.graph.ids import Ids, no_splits, size_of_axis, splits_by, values_of
from tf_ps.graph.placement import on_cpu, order_of, orders_of
from tf_ps.graph.replicas import Workers, is_coordinated
from tf_ps.ops.library import native_ops
from tf_ps.ops.pack import Pack, lines_of
from tf_ps.ops.pulling import Pulled
from tf_ps.table.table import Table, check_writable, handle_of, placed_of

# A persistent tape asks for the gradient of every float that a branch or a nested function makes.
tf.no_gradient("TfPsCountKeys")


class Contribution(NamedTuple):
    """One pack's part in an update."""

    tables: Mapping[int, Table]  # of the pulls that take part, by their numbers
    pack: Pack
    gradients: tf.Tensor
    counts: tf.Tensor
    examples: tf.Tensor  # one for each pull
    slots: tf.Tensor | None = None  # int32, one for each key; None or -1 leaves a row's slot alone


class Counted(NamedTuple):
    """A pull whose keys are to be counted."""

    pull: int
    index: Ids
    is_strict: bool  # or else clicks that do not fit the ids are left out


def count_keys(
    pack: Pack,
    pulls: Sequence[Counted],
    show: tf.Tensor | float | None,
    click: tf.Tensor | float | None,
) -> tf.Tensor:
    """`[keys, 2]`: the sums of each key's shows and clicks."""
    regular = no_splits()
    splits = [regular if isinstance(p.index, tf.Tensor) else splits_by(p.index, 1) for p in pulls]
    pairs = zip(pulls, splits, strict=True)
    return native_ops.tf_ps_count_keys(
        pack.keys,
        pack.places_input(),
        [values_of(one.index) for one in pulls],
        splits,
        tf.cast(1.0 if show is None else show, tf.float32),
        tf.cast(0.0 if click is None else click, tf.float32),
        pulls=lines_of([(one.pull, own is not regular, one.is_strict) for one, own in pairs]),
    )


def examples_in(index: Ids) -> tf.Tensor | int:
    return size_of_axis(index, 0) if index.shape.rank else 1


@tf.autograph.experimental.do_not_convert
def push(
    pulled: Pulled,
    gradients: Any,
    *,
    show: tf.Tensor | float | None = None,
    click: tf.Tensor | float | None = None,
    examples: tf.Tensor | float | None = None,
) -> None:
    """Queues one update of the pulled keys.

    Args:
        pulled: What `pull` returned.
        gradients: For `pulled.rows`, and of their shape.
        show: One value, or one for each example. By default 1.
        click: One value, or one for each example. By default 0.
        examples: How many examples the loss is the mean of, by which ShowAdagrad recovers their
            sum. By default the batch size; 1 for a summed loss.

    Raises:
        ValueError: `gradients` is None.
        tf.errors.InvalidArgumentError: A gradient is not finite. No row has changed.

    Examples:
        >>> table = tf_ps.Table("ads", dim=1, optimizer="sgd", initializer="zeros")
        >>> pulled = tf_ps.ops.pull(table, np.array([7]))
        >>> tf_ps.ops.push(pulled, [[100.0]])
        >>> table.lookup([7]).tolist()
        [[-1.0]]
    """
    if gradients is None:
        raise ValueError("`gradients` is None. Call tape.watch(pulled.rows) before using them.")
    with on_cpu():
        part = Contribution(
            {0: pulled.table},
            pack := Pack.of(pulled),
            tf.cast(tf.convert_to_tensor(gradients), tf.float32),
            count_keys(pack, [Counted(0, pulled.index, True)], show, click),
            tf.cast(examples_in(pulled.index) if examples is None else examples, tf.float32),
        )
    push_all([part])


def push_all(
    parts: Sequence[Contribution],
    loss_scale: tf.Tensor | None = None,
    step_is_finite: tf.Tensor | bool = True,
    workers: Workers | None = None,
) -> tf.Tensor:
    """One update of each table, from all its parts, in one request to each server.

    No table moves if any gradient is not finite. With a `loss_scale`, such a step only counts. With
    `workers`, it is this process's part of an update that the servers sum.
    """
    by_id: dict[int, tuple[Table, list[tuple[int, int]]]] = {}  # a table's handles share an entry
    for number, part in enumerate(parts):
        for pull, table in part.tables.items():
            check_writable(table)
            by_id.setdefault(placed_of(table).id, (table, []))[1].append((number, pull))
    # A server takes a worker's pushes in order, and holds each until the others' parts are there.
    # Workers that sent their tables in different orders would wait for each other.
    entries = sorted(by_id.values(), key=lambda entry: entry[0].name)
    # Under a coordinator, any worker's next step, or a save, must see this push.
    elsewhere = is_coordinated(tf.distribute.get_strategy())
    lines = [
        " ".join(map(str, (len(own), *handle_of(table).schedule_numbers())))
        + f" {handle_of(table).op_line(by_value=elsewhere)}"
        for table, own in entries
    ]
    with on_cpu():
        no_slots = tf.zeros([0], tf.int32)
        return native_ops.tf_ps_push(
            [rate for table, _ in entries for rate in _rates(table, elsewhere)],
            tf.cast(1.0 if loss_scale is None else loss_scale, tf.float32),
            step_is_finite,
            [part.pack.keys for part in parts],
            [part.gradients for part in parts],
            [part.counts for part in parts],
            [part.examples for part in parts],
            [part.pack.generations for part in parts],
            [part.pack.places_input() for part in parts],
            [no_slots if part.slots is None else part.slots for part in parts],
            orders_of([table for table, _ in entries]),
            tables="\n".join(lines),
            parts=lines_of([numbers for _, own in entries for numbers in own]),
            loss_scaled=loss_scale is not None,
            wait=elsewhere,
            **(workers or Workers())._asdict(),
        )


def _rates(table: Table, by_value: bool) -> list[tf.Tensor | float]:
    """Of schedules. The op takes a plain rate from the table, so that it needs no new trace."""
    handle = handle_of(table)
    if not any(handle.schedule_numbers()):
        return [0.0, 0.0]
    step = native_ops.tf_ps_steps(order_of(table), **handle.op_attributes(by_value))
    return [
        tf.cast(optimizer.learning_rate(step), tf.float32)
        if callable(optimizer.learning_rate)
        else 0.0
        for optimizer in handle.optimizers()
    ]


def is_finite(gradients: tf.Tensor) -> tf.Tensor:
    # Reductions make no copy of the gradients, and on the CPU they pass a NaN on.
    with on_cpu():
        return (tf.reduce_max(gradients) <= 1e18) & (tf.reduce_min(gradients) >= -1e18)
