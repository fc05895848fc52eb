"""The pipeline of a model without a cut: the rows of coming batches are fetched ahead."""

from collections.abc import Callable
from typing import Any

import keras

from tf_ps.data.prefetch import hint
from tf_ps.ops import meters, private_api
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.tracing import build_by_tracing
from tf_ps.training.early_pulls import EarlyPulls
from tf_ps.training.halves import Batch
from tf_ps.training.lanes import Ticket
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.staged_steps import StagedSteps
from tf_ps.training.tracing import Traces, trace


class PrefetchedSteps(StagedSteps):
    mode = "prefetched"

    def __init__(self, model: keras.Model, options: Pipeline, step: Callable[[Any], Any]) -> None:
        """`step` is Keras' own train function."""
        super().__init__(model, options)
        self._plain_step, self._hints = step, Traces(self._make_hints)

    def _make_hints(self, specs: Any) -> Callable[..., Any]:
        model = self.model

        def forward(data: Any) -> None:
            x = keras.utils.unpack_x_y_sample_weight(data)[0]
            model(x, training=True) if private_api.takes_training(model) else model(x)

        if not private_api.is_fully_built(model):
            build_by_tracing(forward, specs)
        pulls = EarlyPulls(forward, specs, model.tables)

        def hints(data: Any) -> None:
            with on_cpu():
                wanted = [(one.table, ids) for one, ids in pulls.with_ids(data) if one.training]
                for table, ids in wanted:
                    hint(table, ids, self.options.depth, len(wanted))

        return trace(hints, specs)

    def _trace(self, data: Any) -> None:
        self._hints.of(data)

    def _prepare(self, data: Ticket, *gates: Ticket) -> Ticket:
        def fetch(data: Any) -> Any:
            # Tracing here would disturb the caller's: both call the model.
            if self._depth and (hints := self._hints.ready_for(data)):
                hints(data)
            return data

        return self._lanes.submit("front", fetch, data)

    def _train(self, prepared: Any) -> tuple[Any, list[Ticket]]:
        self._trace(prepared)
        with self.clock.timing("step"):
            logs = self._plain_step(iter([prepared]))
        meters.add(batches=1, examples=Batch.of(prepared).examples)
        return logs, []
