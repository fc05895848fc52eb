"""A phase at work on the passes of a job, alone or among other workers."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_ps.callbacks.freeze import Freeze
from tf_ps.client.cluster import connection_of
from tf_ps.compat import private_api
from tf_ps.data.layout import Layout
from tf_ps.distribute.asynchronous.shared_optimizer import shared_optimizer_of
from tf_ps.graph.tracing import build_by_tracing
from tf_ps.jobs.job import Job
from tf_ps.layers.table_layer import features_of
from tf_ps.metrics.summed_metrics import over_workers
from tf_ps.online import heterogeneous
from tf_ps.online.pass_scores import PassScores
from tf_ps.online.phase import Phase
from tf_ps.table.dense import blocks_of
from tf_ps.table.handle import Handle
from tf_ps.table.table import handle_of
from tf_ps.training.model import has_strategy

SCORING_BATCH = 4096


class RunningPhase:
    """Between phases, every worker's own variables are the truth, and the same on all.

    So layers can be shared between phases, and be restored or shifted, without the servers' copy.
    """

    def __init__(
        self,
        phase: Phase,
        source: str,
        layout: Layout,
        batches: tf.data.Dataset,
        scoring_batches: tf.data.Dataset,
        job: Job,
    ) -> None:
        self.phase, self.source, self._job = phase, source, job
        self._batches, self._scoring_batches = batches, scoring_batches
        model = phase.model
        self._shared = shared_optimizer_of(model)
        self.remote_name = heterogeneous.shared_name(job, phase)
        self._shared_name = self._shared.name if self._shared else self.remote_name
        if (
            job.workers > 1
            and not job.heter_workers
            and not self._shared
            and model.distribute_strategy.num_replicas_in_sync == 1
        ):
            raise ValueError(
                f"Each worker would train a tower of its own for '{phase.name}'. Use tf_ps.Model "
                "and compile it after joining the job, or give it a SharedOptimizer."
            )
        self._tasks = layout.tasks
        with model.distribute_strategy.scope():
            build_by_tracing(self._build, *batches.element_spec)
        phase._describe(layout)
        self._scores = PassScores(model, layout.tasks, batches.element_spec)
        fixed = [table for table in phase.tables if table not in phase._updated()]
        self._callbacks = [Freeze(tables=fixed)] * bool(fixed) + phase.callbacks

    def _build(self, x: Any, label: Any, weight: Any = None) -> None:
        """The metrics too, which a worker that gets no batch must have to add up."""
        output = self.phase.model(x, training=False)
        count = len(self._tasks)
        is_click = [*self._tasks.values()] == ["binary"]
        shapes = [[count]] + [[]] * (count == 1) + [[2]] * is_click
        if not isinstance(output, tf.Tensor) or output.shape[1:] not in shapes:
            wanted = (
                "probabilities, [batch, 1] or [batch, 2]"
                if is_click
                else f"predictions, [batch, {count}]"
            )
            raise ValueError(
                f"The model of '{self.phase.name}' must give one tensor of {wanted}, but gives "
                f"{output}."
            )
        private_api.build_compiled_parts(self.phase.model, label, output)

    def shared_among(self, tables: Iterable[str]) -> list[str]:
        """Those in which the servers keep its weights, their optimiser's state and statistics."""
        name = self._shared_name
        return [t for t in tables if name and (t == name or t.startswith(f"{name}.statistics"))]

    def shared_tables(self) -> list[Handle]:
        if self._shared:
            return [handle_of(blocks_of(table)) for table in self._shared.tables]
        cluster = self._job.cluster
        names = self.shared_among(cluster.tables()) if self.remote_name else []
        opened = [connection_of(cluster).open(name, None) for name in names]
        return [Handle(placed, placed.settings) for placed in opened]

    def drop_shared_weights(self) -> None:
        """Those that an earlier run left on the servers: the checkpoint is what counts."""
        is_unused = self.remote_name or (self._shared and not self._shared.built)
        if is_unused and self._job.is_chief:
            for table in self.shared_among(self._job.cluster.tables()):
                self._job.cluster.drop(table)

    def build_optimizer(self) -> None:
        model = self.phase.model
        if not model.optimizer.built:
            with model.distribute_strategy.scope():
                model.optimizer.build(model.trainable_variables)

    def share_the_chiefs_weights(self) -> None:
        if self._shared and self._job.is_chief:
            self._shared.overwrite()
        self._barrier()
        if self._shared:
            self._shared.pull()
        self._barrier()  # or a quick worker's first push would reach a slow one's pull

    def score(self) -> dict[str, Any]:
        self._scores.gather(self._scoring_batches)
        self._barrier()
        return self._scores.over_workers(self._job, self.phase.name)

    def train(self) -> dict[str, Any]:
        self.share_the_chiefs_weights()
        heterogeneous.order_fit(self._job, self.phase)
        model = self.phase.model
        # As a function, a strategy takes the batches as this worker's own.
        batches = (lambda _: self._batches) if has_strategy(model) else self._batches
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your input ran out of data")  # it has no length
            model.fit(batches, shuffle=False, verbose=0, callbacks=self._callbacks)
        self._barrier()
        if self._shared:
            self._shared.pull()
        return over_workers(model, self._job, name="online training")

    def _barrier(self) -> None:
        self._job.barrier("online phase", timeout=math.inf)


def check_together(running: Sequence[RunningPhase]) -> None:
    for place, later in enumerate(running):
        counted = {feature.table for feature in features_of(later.phase.model) if feature.cvm}
        for earlier in running[:place]:
            first, second = earlier.phase.name, later.phase.name
            if first.casefold() == second.casefold():
                raise ValueError(f"Two phases are named '{second}'. Rename one.")
            if earlier._shared_name and earlier._shared_name == later._shared_name:
                raise ValueError(
                    f"'{first}' and '{second}' would keep their weights in the same dense table, "
                    f"'{later._shared_name}'. Give each model, or SharedOptimizer, its own name."
                )
            if earlier.source == later.source and counted & set(earlier.phase._updated()):
                raise ValueError(
                    f"The phase '{second}' sees CVM columns to which '{first}' has just added the "
                    "same examples' clicks, so it would learn to read its labels. Put it first, or "
                    f"set update_tables of '{first}' to false."
                )
