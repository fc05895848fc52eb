"""What the layers of one training step share: its shows, clicks and loss scale, and one push."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_ps.ops import private_api, replicas, statistics
from tf_ps.ops.library import native_ops
from tf_ps.ops.placement import on_cpu, order_of
from tf_ps.ops.pushing import Contribution, is_finite, push_all
from tf_ps.ops.statistics import Increment
from tf_ps.table.table import Table

# Each replica of a strategy traces in a thread of its own.
_state = threading.local()


@dataclass
class Step:
    show: Any
    click: Any
    loss_scale: Any
    examples: Any
    click_is_guess: bool = False  # the label stands in, so it need not fit every layer's ids
    is_finite: Any = True
    was_seen: bool = False  # by a layer that trains
    graph: Any = field(default_factory=private_api.trace)
    # By table, and then by the pull that each came from. Handles of one table share an entry.
    recorded: dict[int, tuple[Table, dict[object, Contribution]]] = field(default_factory=dict)
    statistics: dict[int, Increment] = field(default_factory=dict)  # by variable

    def record(self, table: Table, pull: object, part: Contribution) -> None:
        parts = self.recorded.setdefault(table._placed.id, (table, {}))[1]
        if pull in parts:  # a second loss of the same forward pass: its ids were shown only once
            part = part._replace(gradients=part.gradients + parts[pull].gradients)
        parts[pull] = part

    def push(self) -> None:
        statistics.apply(list(self.statistics.values()))
        if not self.recorded:
            return
        pushed = replicas.once_for_process(_push_together, self)
        if replicas.replica_number():
            # This replica's later pulls in the same graph must wait for the push too.
            with on_cpu(), tf.control_dependencies([pushed]):
                for table, _ in self.recorded.values():
                    native_ops.tf_ps_steps(order_of(table), **table._handle.op_attributes())


def _push_together(steps: Sequence[Step]) -> tf.Tensor:
    """One update of each table, from the steps of this process's replicas."""
    by_table: dict[int, tuple[Table, list[Contribution]]] = {}
    for each in steps:
        for key, (table, by_pull) in each.recorded.items():
            by_table.setdefault(key, (table, []))[1].extend(by_pull.values())
    workers = replicas.workers_of(tf.distribute.get_strategy())
    with on_cpu():
        checks = [each.is_finite for each in steps]
        if len(by_table) > 1:  # no table may move if another's gradient is bad
            checks += [
                is_finite(part.gradients) for _, parts in by_table.values() for part in parts
            ]
        finite = checks[0] if len(checks) == 1 else tf.reduce_all(checks)
        pushes: list[tf.Tensor] = []
        for table, parts in sorted(by_table.values(), key=lambda entry: entry[0].name):
            # A server takes a worker's pushes in order, and holds each until the others' parts are
            # there. Workers that sent their tables in different orders would wait for each other.
            with tf.control_dependencies(pushes[-1:] if workers.size > 1 else []):
                pushes.append(push_all(table, parts, steps[0].loss_scale, finite, workers))
        return pushes[0] if len(pushes) == 1 else tf.add_n(pushes)


def current() -> Step | None:
    return getattr(_state, "step", None)


@contextmanager
def within(context: Step) -> Iterator[None]:
    outer, _state.step = current(), context
    try:
        yield
    finally:
        _state.step = outer


@contextmanager
def collecting_statistics() -> Iterator[list[Increment]]:
    """For a loop's body or a nested function, which must hand them out to the step's graph."""
    collected: list[Increment] = []
    with within(inner := Step(None, None, None, None)):
        yield collected
    collected += inner.statistics.values()


@contextmanager
def entered(context: Step) -> Iterator[None]:
    with within(context):
        yield
    context.push()


@contextmanager
def step(
    *, show: Any = None, click: Any = None, loss_scale: Any = None, examples: Any = None
) -> Iterator[None]:
    """Around the forward and backward pass of a hand-written step: one update for each table.

    Args:
        show: One value, or one for each example. By default 1.
        click: Likewise. `cvm=True` and score policies need it.
        loss_scale: What the loss is multiplied by. A step that overflows is then skipped.
        examples: How many examples the loss is the mean of. By default each layer's batch size.
    """
    with entered(context := Step(show, click, loss_scale, examples)):
        yield
    if not context.was_seen:
        warnings.warn(
            "No layer trained a table within this tf_ps.step. It does not reach into a tf.function "
            "that was traced already: put it inside.",
            stacklevel=3,
        )
