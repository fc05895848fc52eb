"""The pipeline of a model with a cut."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.training.lanes import Ticket
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.staged_steps import StagedSteps
from tf_ps.training.stages import Embedded, Stages, Trained
from tf_ps.training.tracing import Traces


class Pulling(NamedTuple):
    stages: Stages
    data: Any
    outputs: Any  # of the early pulls, so far


class InFlight(NamedTuple):
    stages: Stages
    data: Any
    embedded: Embedded
    trained: Trained | None = None


class CutSteps(StagedSteps):
    """A lane for each stage but the tower, which the caller runs."""

    mode = "cut"

    def __init__(self, model: keras.Model, options: Pipeline) -> None:
        super().__init__(model, options)
        self.device = device_of_tower(model)
        self._traces = Traces(self._make_stages)
        self._logs: Any = None
        self._pulls_early = False

    def _make_stages(self, specs: Any) -> Stages:
        return Stages(self.model, self.options, self.device, specs, remote=False)

    def _trace(self, data: Any) -> None:
        self._pulls_early = self._traces.of(data).pulls is not None

    def _prepare(self, data: Ticket, *gates: Ticket) -> Ticket:
        submit = self._lanes.submit
        if not self._pulls_early:
            return submit("front", lambda data, *_: _front(_pull(self._dedup(data))), data, *gates)
        # Dedup reads no rows, so it need not wait for the pushes.
        return submit(
            "front", _front, submit("pull", _pull, submit("dedup", self._dedup, data), *gates)
        )

    def _dedup(self, data: Any) -> Pulling:
        stages = self._traces.of(data)
        return Pulling(stages, data, stages.pulls.dedup(data) if stages.pulls else [])

    def _tower(self, step: InFlight) -> Trained:
        with self.clock.timing("tower"):
            return step.stages.tower(step.embedded)

    def _train(self, prepared: InFlight) -> tuple[Any, list[Ticket]]:
        stages, data, embedded, _ = prepared
        trained = self._tower(prepared)

        def after(*_: Any) -> None:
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
            # Not fatal, which would drop the pushes of steps that the tower has made. Its error
            # passes from one to the next, and stops the batch that waits for it.
            left.append(self._lanes.submit("after", after, *self._latest[-1:]))
        if not self._depth or (stages.measure and self._logs is None):
            with self.clock.timing("waiting"):
                for ticket in left:
                    self._lanes.wait(ticket)
        return self._logs if stages.measure else trained.logs, left

    def begin_epoch(self, steps: int | None) -> None:
        super().begin_epoch(steps)
        self._logs = None


def _pull(step: Pulling, *_: Any) -> Pulling:
    pulls = step.stages.pulls
    return step._replace(outputs=pulls.fetch(step.outputs)) if pulls else step


def _front(step: Pulling) -> InFlight:
    return InFlight(step.stages, step.data, step.stages.front(step.data, step.outputs))


def device_of_tower(model: keras.Model) -> str:
    """By name, since a device scope does not reach other threads."""
    made = [weight.value.device for weight in model.tower.weights]
    return model.tower_device or (made[0] if made else tf.add(0.0, 0.0).device)
