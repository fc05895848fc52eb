"""What the layers of one training step share: its shows, clicks and loss scale, and one push."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.graph import replicas
from tf_ps.graph.placement import on_cpu, order_of
from tf_ps.ops.library import native_ops
from tf_ps.ops.pushing import Contribution, push_all
from tf_ps.ops.step import statistics
from tf_ps.ops.step.statistics import Increment
from tf_ps.table.table import Table, handle_of

# Each replica of a strategy traces in a thread of its own.
_state = threading.local()


@dataclass
class Step:
    show: tf.Tensor | float | None
    click: tf.Tensor | float | None
    loss_scale: tf.Tensor | float | None
    examples: tf.Tensor | float | None
    click_is_guess: bool = False  # the label stands in, so it need not fit every layer's ids
    is_finite: tf.Tensor | bool = True
    was_seen: bool = False  # by a layer that trains
    graph: tf.Graph | None = field(default_factory=private_api.trace)
    is_ahead: bool = False  # a pipeline runs its lookups ahead of the dense step
    recorded: dict[object, Contribution] = field(default_factory=dict)  # by lookup
    statistics: dict[int, Increment] = field(default_factory=dict)  # by variable

    @property
    def tables(self) -> list[Table]:
        """Those that it has gradients for."""
        parts = self.recorded.values()
        return list(dict.fromkeys(table for part in parts for table in part.tables.values()))

    def record(self, lookup: object, part: Contribution) -> None:
        if earlier := self.recorded.get(lookup):
            # A second loss of one forward pass: its ids were shown only once.
            tables = {**earlier.tables, **part.tables}
            part = part._replace(tables=tables, gradients=part.gradients + earlier.gradients)
        self.recorded[lookup] = part

    def push(self) -> None:
        statistics.apply(list(self.statistics.values()))
        if not self.recorded:
            return
        pushed = replicas.once_for_process(_push_together, self)
        if replicas.replica_number():
            # This replica's later pulls in the same graph must wait for the push too.
            with on_cpu(), tf.control_dependencies([pushed]):
                for table in self.tables:
                    native_ops.tf_ps_steps(order_of(table), **handle_of(table).op_attributes())


def push(steps: Sequence[Step]) -> None:
    """Ends the steps that one graph has for several replicas, or the one that it has."""
    if len(steps) == 1:
        steps[0].push()
    elif any(each.recorded for each in steps):
        _push_together(steps)


def _push_together(steps: Sequence[Step]) -> tf.Tensor:
    """One update of each table, from the steps of this process's replicas."""
    parts = [part for each in steps for part in each.recorded.values()]
    workers = replicas.workers_of(tf.distribute.get_strategy())
    with on_cpu():
        checks = [each.is_finite for each in steps]
        finite = checks[0] if len(checks) == 1 else tf.reduce_all(checks)
        return push_all(parts, steps[0].loss_scale, finite, workers)


def current() -> Step | None:
    return getattr(_state, "step", None)


@contextmanager
def within(context: Step) -> Iterator[None]:
    outer, _state.step = current(), context
    try:
        yield
    finally:
        _state.step = outer


def accumulate(variable: keras.Variable, increment: tf.Tensor, decay: float) -> None:
    """`variable = variable * decay + increment`, once a step, summed over calls and replicas.

    Outside a step context, as under a plain keras.Model, each call is a step.
    """
    added = Increment(variable, tf.cast(increment, variable.dtype), decay)
    step = current()
    if step is None or step.graph is not private_api.trace():
        return statistics.apply([added])
    if earlier := step.statistics.get(id(variable)):
        added = added._replace(value=added.value + earlier.value)
    step.statistics[id(variable)] = added


@contextmanager
def collecting_statistics() -> Iterator[list[Increment]]:
    """For a loop's body or a nested function, which must hand them out to the step's graph."""
    collected: list[Increment] = []
    with within(inner := Step(None, None, None, None)):
        yield collected
    for table in inner.tables:
        raise ValueError(
            f"Table '{table.name}' is looked up after the model's split, as in `compute_loss`, "
            "where micro-batches cannot train it. Look it up in the model, or use no micro-batches."
        )
    collected += inner.statistics.values()


@contextmanager
def entered(context: Step) -> Iterator[None]:
    with within(context):
        yield
    context.push()


@contextmanager
def step(
    *,
    show: tf.Tensor | float | None = None,
    click: tf.Tensor | float | None = None,
    loss_scale: tf.Tensor | float | None = None,
    examples: tf.Tensor | float | None = None,
) -> Iterator[None]:
    """Makes one update for each table out of a hand-written step's forward and backward pass.

    Args:
        show: One value, or one for each example. By default 1.
        click: One value, or one for each example. `cvm=True` and score policies need it.
        loss_scale: What the loss is multiplied by. A step that overflows is then skipped.
        examples: How many examples the loss is the mean of. By default each layer's batch size.

    Returns:
        A context manager, to put around the tape and the call of its `gradient`.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4)
        >>> layer = tf_ps.layers.SparseEmbedding(table)
        >>> with tf_ps.step(click=[1, 0]):
        ...     with tf.GradientTape() as tape:
        ...         loss = tf.reduce_mean(layer(np.array([7, 9])))
        ...     gradients = tape.gradient(loss, layer.trainable_weights)
        >>> table.rows()["click"].to_pylist()
        [1.0, 0.0]
    """
    with entered(context := Step(show, click, loss_scale, examples)):
        yield
    if not context.was_seen:
        warnings.warn(
            "No layer trained a table within this tf_ps.step. It does not reach into a tf.function "
            "that was traced already: put it inside.",
            stacklevel=3,
        )
