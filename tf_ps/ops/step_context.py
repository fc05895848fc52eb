"""What the layers of one training step share: its shows, clicks and loss scale, and one push."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_ps.ops import private_api
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.pushing import Contribution, is_finite, push_all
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

    def record(self, table: Table, pull: object, part: Contribution) -> None:
        parts = self.recorded.setdefault(table._placed.id, (table, {}))[1]
        if pull in parts:  # a second loss of the same forward pass: its ids were shown only once
            part = part._replace(gradients=part.gradients + parts[pull].gradients)
        parts[pull] = part

    def push(self) -> None:
        with on_cpu():
            finite = self.is_finite
            if len(self.recorded) > 1:  # no table may move if another's gradient is bad
                every = [part for _, parts in self.recorded.values() for part in parts.values()]
                finite = tf.reduce_all([finite, *(is_finite(part.gradients) for part in every)])
            for table, parts in self.recorded.values():
                push_all(table, list(parts.values()), self.loss_scale, finite)


def current() -> Step | None:
    return getattr(_state, "step", None)


@contextmanager
def entered(context: Step) -> Iterator[None]:
    outer, _state.step = current(), context
    try:
        yield
    finally:
        _state.step = outer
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
