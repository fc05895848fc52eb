"""The executor of a CPU worker whose dense step runs in a heterogeneous worker."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from tf_ps.compat import private_api
from tf_ps.distribute.sync.feed import Shares
from tf_ps.errors import TableError
from tf_ps.jobs.job import Job
from tf_ps.jobs.roster_watch import watch_roster
from tf_ps.ops.step import statistics
from tf_ps.rpc import pipes
from tf_ps.training.activations import Activations
from tf_ps.training.executors import heter_worker, mailbox, stages, tower_state
from tf_ps.training.executors.local import Executor, InFlight
from tf_ps.training.executors.mailbox import Message
from tf_ps.training.executors.stage_threads import Future, StageThreads
from tf_ps.training.executors.stages import Stages, Trained
from tf_ps.training.executors.tracing import specs_of
from tf_ps.training.split import Split
from tf_ps.training.step import Feedback, Result, TrainingStep
from tf_ps.training.xla import every_layer

_LAST_WORDS_SECONDS = 0.5  # its own error, if that comes, says more than the roster does
_ENDS = {
    "lost": "has died, or no longer answers",
    "failed": "has failed",
    "finished": "has finished. Its script must call `fit` as often as this one",
}


class _Link:
    """One fit's way to its heterogeneous worker, which answers requests in order."""

    def __init__(self, job: Job, threads: StageThreads) -> None:
        index = job.index % job.heter_workers
        self._job, self._member = job, job.workers + index
        offer = job.wait_for(heter_worker.address_of(index), sender=self._member)
        host, line = pipes.read_offer(offer)
        self.name = f"Heterogeneous worker {index} at {host}:{line.tls_port or line.port}"
        try:
            self._box = mailbox.Mailbox(pipes.dial(offer, job.timeout))
        except (OSError, TableError) as error:
            raise self._out_of_reach(error) from None
        self._is_closed = False
        self._watch = watch_roster(
            job, self._end_in, _LAST_WORDS_SECONDS, lambda end: threads.fail(TableError(end))
        )

    def send(self, message: Message) -> None:
        self._box.send(message._replace(header={**message.header, "worker": self._job.index}))

    def receive(self) -> Message:
        if (packed := self._box.receive()) is None:
            raise self._out_of_reach("the connection has ended")
        reply = mailbox.unpack(packed)
        if "error" in reply.header:
            raise TableError(f"{self.name} failed: {reply.header['error']}")
        return reply

    def close(self, abruptly: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._watch.stop()
        if abruptly:
            self.send(Message({"kind": "leave"}))
        self._box.close()

    def _out_of_reach(self, cause: object) -> TableError:
        return TableError(f"{self.name} cannot be reached, and may have died: {cause}")

    def _end_in(self, roster: Sequence[str]) -> str | None:
        end = None if self._is_closed else _ENDS.get(roster[self._member])
        return end and f"{self.name} {end}."


class RemoteExecutor(Executor):
    """With two more stage threads, which send activations and receive their gradients."""

    is_remote = True

    def __init__(self, step: TrainingStep, job: Job) -> None:
        super().__init__(step)
        self.device, self._model, self._job = "/CPU:0", step.model, job
        self._x_specs: Any = None
        self._element_spec: Any = None
        self._encoded_specs: dict[Stages, bytes] = {}

    @contextmanager
    def fitting(self, threads: StageThreads) -> Iterator[None]:
        self._has_sent_weights = self._is_out_of_date = False
        self._weights_are_new, self._under_way = True, 0
        self._sent_rate: float | None = None
        self._fetched: Any = None
        self._threads, self._link = threads, _Link(self._job, threads)
        try:
            yield
        finally:
            self._link.close(abruptly=True)

    def read(self, iterator: Any) -> Shares:
        self._element_spec = iterator.element_spec
        return super().read(iterator)

    def make_stages(self, specs: Shares) -> Stages:
        self._x_specs = keras.utils.unpack_x_y_sample_weight(specs.parts[0])[0]
        stages.build(self._model, self._x_specs, self.device)
        _check_can_run_remotely(self.step.split, self._job)
        made = super().make_stages(specs)
        (looked,) = specs_of(made.lookup.structured_outputs).parts
        self._encoded_specs[made] = private_api.encode_specs(tuple(map(tuple, looked)))
        return made

    def submit(self, looked_up: Future) -> Future:
        if self._fetched is not None:  # callbacks have run since
            now = tower_state.variables(self._model, self._job)
            pairs = zip(now, self._fetched, strict=True)
            self._weights_are_new |= any(
                variable is not self._model.optimizer.learning_rate
                and not np.array_equal(variable, value, equal_nan=True)
                for variable, value in pairs
            )
            self._fetched = None
        if self._weights_are_new:
            self._send_weights()
        header = {"kind": "step", "hooks": self.step.hooks.plan, **self._changed_rate()}
        self._is_out_of_date, self._under_way = True, self._under_way + 1

        def send(batch: InFlight) -> tuple[InFlight, float]:
            specs = self._encoded_specs[batch.stages]
            self._link.send(Message(header, specs, batch.front.parts[0]))
            return batch, time.perf_counter()

        sent = self._threads.submit("send", send, looked_up)
        return self._threads.submit("receive", self._receive, sent)

    def _send_weights(self) -> None:
        first = not self._has_sent_weights
        state = tower_state.pack(self._model, self._job, self._x_specs, kind="set", first=first)
        self._threads.submit("send", lambda: self._link.send(state), fatal=True)
        self._weights_are_new, self._has_sent_weights = False, True

    def _changed_rate(self) -> dict[str, float]:
        """Callbacks set it here. A schedule runs there."""
        rate = self._model.optimizer.learning_rate
        if (
            not isinstance(rate, keras.Variable)
            or (value := float(rate.numpy())) == self._sent_rate
        ):
            return {}
        self._sent_rate = value
        return {"rate": value}

    def _receive(self, sent: tuple[InFlight, float]) -> InFlight:
        (batch, sent_at), clock = sent, self._threads.clock
        start = max(sent_at, time.perf_counter())
        reply = self._link.receive()
        # Of the wait, what the other process did not account for was spent on the way back.
        there = reply.header["seconds_held"] - (start - sent_at)
        clock.add("copy_back", max(time.perf_counter() - start - max(there, 0), 0))
        clock.add("tower", reply.header["seconds_of_tower"])
        feedback, predictions, *rest = reply.body
        result = Result(Feedback(*feedback), Activations(*predictions), *rest)
        return batch._replace(trained=Trained([result]))

    def train(self, batch: InFlight, threads: StageThreads) -> Trained:
        assert batch.trained
        self._under_way -= 1
        return batch.trained

    def _ask(self, kind: str) -> None:
        """For the tower as it is after all that was sent."""
        link, threads = self._link, self._threads
        sent = threads.submit("send", lambda: link.send(Message({"kind": kind})))
        reply = threads.wait(threads.submit("receive", lambda _: link.receive(), sent))
        if reply.body is not None and not (self._weights_are_new and self._has_sent_weights):
            rate = self._model.optimizer.learning_rate
            tower_state.assign(self._model, self._job, reply, "/CPU:0", keep=rate)
            self._fetched = reply.body
        self._is_out_of_date = self._under_way > 0

    def fetch_weights(self, to_write: bool) -> None:
        if self._is_out_of_date:  # also to write, since what is written may be only a part
            self._ask("get")
        self._weights_are_new |= to_write

    def end_epoch(self) -> None:
        self._under_way = 0

    def finish(self) -> None:
        # Several heterogeneous workers start from the chief's weights and from their own first
        # worker's count of steps, also if those had no batch.
        is_awaited = self._job.index < self._job.heter_workers != 1
        if is_awaited and not self._has_sent_weights and self._element_spec is not None:
            if self._x_specs is None:
                self._x_specs = keras.utils.unpack_x_y_sample_weight(self._element_spec)[0]
                stages.build(self._model, self._x_specs, self.device)
            self._send_weights()
        self._ask("finish")
        self._link.close(abruptly=False)


def _check_can_run_remotely(split: Split, job: Job) -> None:
    weights = [weight for layer in split.sparse_layers for weight in layer.weights]
    to_share = [w for w in weights if job.workers > 1 and statistics.declaration_of(w)]
    if found := stages.trainable_in_sparse_part(split) + to_share:
        raise ValueError(
            f"`embed` has the weight '{found[0].path}', but only the heterogeneous worker updates "
            "dense weights. Move its layer into the tower."
        )
    layers = [one for one in every_layer(split.dense_layers) if not isinstance(one, keras.Model)]
    if inner := [metric for layer in layers for metric in layer.metrics]:
        raise ValueError(
            f"The tower's own metric '{inner[0].name}' would be updated in another process than "
            "the one that reports it. Give it to `compile`."
        )
