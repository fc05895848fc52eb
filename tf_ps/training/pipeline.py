"""tf_ps.Pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tf_ps.config.checks import integer

MAX_DEPTH = 64


@dataclass(frozen=True)
class Pipeline:
    """How `fit` overlaps and splits the steps of a `tf_ps.Model`.

    It needs a model with a split: a `SplitModel`, or a functional model.

    Args:
        depth: How many batches the CPU may run ahead of the tower. A batch's rows lack at most that
            many of this process's latest updates. With 0 nothing overlaps.
        micro_batch_size: The tower takes each batch in pieces of this size, and is updated once.
        accumulate_steps: The same, by the number of pieces. With both, a batch may hold no more
            than their product.
        metrics_on_cpu: The metrics are updated on the CPU, beside the tower's next step.
        after_step: Is called with each batch and its predictions, in order. With a depth above 0,
            that is on a thread of its own.

    Raises:
        ValueError: A number is out of range.
        TypeError: `after_step` is not a function.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, pipeline=tf_ps.Pipeline(micro_batch_size=256))
        >>> model.pipeline.depth
        2
    """

    depth: int = 2
    micro_batch_size: int | None = None
    accumulate_steps: int | None = None
    metrics_on_cpu: bool = False
    after_step: Callable[[Any, Any], object] | None = None

    def __post_init__(self) -> None:
        integer("depth", self.depth, 0, MAX_DEPTH)
        for name in ("micro_batch_size", "accumulate_steps"):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), 1, 2**31 - 1)
        if self.after_step is not None and not callable(self.after_step):
            raise TypeError(f"`after_step` must be a function, but is {self.after_step!r}.")

    @property
    def _splits(self) -> bool:
        return bool(self.micro_batch_size or self.accumulate_steps)

    @property
    def _only_overlaps(self) -> bool:
        return self == Pipeline(self.depth)
