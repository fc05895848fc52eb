"""The pipeline of a model with a cut."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.training.lanes import Ticket
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.staged_steps import StagedSteps
from tf_ps.training.stages import Embedded, Stages, Trained
from tf_ps.training.tracing import Traces


class InFlight(NamedTuple):
    stages: Stages
    data: Any
    embedded: Embedded
    trained: Trained | None = None


class CutSteps(StagedSteps):
    """Lanes for reading, the front, the back and what comes after. The caller runs the tower."""

    mode = "cut"

    def __init__(self, model: keras.Model, options: Pipeline) -> None:
        super().__init__(model, options)
        self.device = device_of_tower(model)
        self._traces = Traces(self._make_stages)
        self._logs: Any = None

    def _make_stages(self, specs: Any) -> Stages:
        return Stages(self.model, self.options, self.device, specs, remote=False)

    def _trace(self, data: Any) -> None:
        self._traces.of(data)

    def _prepare(self, data: Ticket, *gates: Ticket) -> Ticket:
        return self._lanes.submit("front", self._front, data, *gates)

    def _front(self, data: Any, *_: Any) -> InFlight:
        stages = self._traces.of(data)
        return InFlight(stages, data, stages.front(data))

    def _tower(self, step: InFlight) -> Trained:
        with self.clock.timing("tower"):
            return step.stages.tower(step.embedded)

    def _train(self, prepared: InFlight) -> tuple[Any, list[Ticket]]:
        stages, data, embedded, _ = prepared
        trained = self._tower(prepared)

        def after() -> None:
            assert trained.predictions
            if stages.measure:
                self._logs = stages.measure(embedded.batch, trained.predictions, trained.loss)
            if self.options.after_step:
                self.options.after_step(data, trained.predictions.outputs)

        left = []
        if back := stages.back:
            pushing = lambda: back(embedded.saved, trained.feedback)  # noqa: E731
            left.append(self._lanes.submit("back", pushing, fatal=True))
        if trained.predictions is not None:
            left.append(self._lanes.submit("after", after, fatal=True))
        if not self._depth or (stages.measure and self._logs is None):
            with self.clock.timing("waiting"):
                for ticket in left:
                    self._lanes.wait(ticket)
        return self._logs if stages.measure else trained.logs, left

    def begin_epoch(self, steps: int | None) -> None:
        super().begin_epoch(steps)
        self._logs = None


def device_of_tower(model: keras.Model) -> str:
    """By name, since a device scope does not reach other threads."""
    made = [weight.value.device for weight in model.tower.weights]
    return model.tower_device or (made[0] if made else tf.add(0.0, 0.0).device)
