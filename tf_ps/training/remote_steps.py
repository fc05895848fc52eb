"""The pipeline of a CPU worker whose tower runs in a heterogeneous worker."""

import dataclasses
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ps.cluster.connection import new_id
from tf_ps.cluster.job import Job
from tf_ps.errors import TableError
from tf_ps.ops import private_api, statistics
from tf_ps.training import heter_worker, mailbox, stages, tower_state
from tf_ps.training.crossing import Crossing
from tf_ps.training.cut_steps import CutSteps, InFlight
from tf_ps.training.lanes import Lanes, Ticket
from tf_ps.training.mailbox import Mailbox, Message
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.staged_steps import NoMoreBatches
from tf_ps.training.stages import Feedback, Stages, Trained
from tf_ps.training.tracing import specs_of

_WATCH_SECONDS = 0.5
_ENDS = {
    "lost": "has died, or no longer answers",
    "failed": "has failed",
    "finished": "has finished. Its script must call `fit` as often as this one",
}


class _Link:
    """One fit's way to its heterogeneous worker, which answers requests in order."""

    def __init__(self, job: Job, lanes: Lanes) -> None:
        index = job.index % job.heter_workers
        self._job, self._member = job, job.workers + index
        address = job.wait_for(heter_worker.address_of(index), sender=self._member).decode()
        self.name = f"Heterogeneous worker {index} at {address}"
        replies = f"replies-{new_id():x}"
        self._sender = {"worker": job.index, "mailbox": replies}
        self._requests = Mailbox(f"grpc://{address}", heter_worker.REQUESTS)
        self._replies = Mailbox(f"grpc://{address}", replies)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=[lanes], name="tf_ps_watch", daemon=True).start()

    def send(self, message: Message) -> None:
        with self._naming_the_peer():
            self._requests.send(message._replace(header={**message.header, **self._sender}))

    def take(self) -> Any:
        with self._naming_the_peer():
            return self._replies.take()

    def unpack(self, parts: Any) -> Message:
        reply = mailbox.unpack(parts)
        if "error" in reply.header:
            raise TableError(f"{self.name} failed: {reply.header['error']}")
        return reply

    def close(self, abruptly: bool) -> None:
        if self._closed.is_set():
            return
        self._closed.set()

        def leave() -> None:
            if abruptly:
                with suppress(TableError):
                    self.send(Message({"kind": "leave"}))
            self._replies.shut()  # which tells it that nothing is on its way any more
            self._requests.close()
            self._replies.close()

        mailbox.without_hanging(leave)

    @contextmanager
    def _naming_the_peer(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            cause = error.message.partition("\n")[0]
            raise TableError(f"{self.name} cannot be reached, and may have died: {cause}") from None

    def _watch(self, lanes: Lanes) -> None:
        """A peer that is frozen or cut off ends no call."""
        while not self._closed.wait(_WATCH_SECONDS):
            with suppress(TableError, ValueError):  # the tables report their servers' faults
                if (state := self._job.roster()[self._member]) in _ENDS:
                    # A moment later, since its own last words say more.
                    if not self._closed.wait(_WATCH_SECONDS):
                        lanes.fail(TableError(f"{self.name} {_ENDS[state]}."))
                    return


class RemoteSteps(CutSteps):
    """With two more lanes, which send activations and receive their gradients."""

    mode, _waits_on_others = "remote", True

    def __init__(self, model: keras.Model, options: Pipeline, job: Job) -> None:
        super().__init__(model, dataclasses.replace(options, metrics_on_cpu=True))
        self.device, self._job = "/CPU:0", job
        self._x_specs: Any = None
        self._encoded_specs: dict[Stages, bytes] = {}

    def __call__(self, iterator: Any) -> Any:
        if not self._is_fitting:
            raise ValueError("A heterogeneous worker serves `fit`, and not `train_on_batch`.")
        return super().__call__(iterator)

    @contextmanager
    def fitting(self) -> Iterator[None]:
        self._has_sent_weights = self._is_out_of_date = False
        self._weights_are_new = True
        self._sent_rate: float | None = None
        self._fetched: Any = None
        with super().fitting():
            self._link = _Link(self._job, self._lanes)
            try:
                yield
            finally:
                self._link.close(abruptly=True)

    def _make_stages(self, specs: Any) -> Stages:
        self._x_specs = keras.utils.unpack_x_y_sample_weight(specs)[0]
        stages.build(self.model, self._x_specs, self.device)
        _check_can_be_parted(self.model, self._job)
        made = Stages(self.model, self.options, self.device, specs, remote=True)
        crossing, batch, _ = specs_of(made.front.structured_outputs)
        self._encoded_specs[made] = private_api.encode_specs((tuple(crossing), tuple(batch)))
        return made

    def _prepare(self, data: Ticket, *gates: Ticket) -> Ticket:
        if self._fetched is not None:  # callbacks have run since
            now = tower_state.variables(self.model, self._job)
            pairs = zip(now, self._fetched, strict=True)
            self._weights_are_new |= any(
                variable is not self.model.optimizer.learning_rate
                and not np.array_equal(variable, value, equal_nan=True)
                for variable, value in pairs
            )
            self._fetched = None
        if self._weights_are_new:
            first = not self._has_sent_weights
            state = tower_state.pack(self.model, self._job, self._x_specs, kind="set", first=first)
            self._lanes.submit("send", lambda: self._link.send(state), fatal=True)
            self._weights_are_new, self._has_sent_weights = False, True
        header = {"kind": "step", **self._changed_rate()}
        self._is_out_of_date = True

        def send(step: InFlight) -> tuple[InFlight, float]:
            body = step.embedded.crossing, step.embedded.batch
            self._link.send(Message(header, self._encoded_specs[step.stages], body))
            return step, time.perf_counter()

        sent = self._lanes.submit("send", send, super()._prepare(data, *gates))
        return self._lanes.submit("receive", self._receive, sent)

    def _changed_rate(self) -> dict[str, float]:
        """Callbacks set it here. A schedule runs there."""
        rate = self.model.optimizer.learning_rate
        if (
            not isinstance(rate, keras.Variable)
            or (value := float(rate.numpy())) == self._sent_rate
        ):
            return {}
        self._sent_rate = value
        return {"rate": value}

    def _receive(self, sent: tuple[InFlight, float]) -> InFlight:
        step, sent_at = sent
        start = max(sent_at, time.perf_counter())
        reply = self._link.unpack(self._link.take())
        # Of the wait, what the other process did not account for was spent on the way back.
        there = reply.header["seconds_held"] - (start - sent_at)
        self.clock.add("copy_back", max(time.perf_counter() - start - max(there, 0), 0))
        self.clock.add("tower", reply.header["seconds_of_tower"])
        feedback, predictions, loss = reply.body
        return step._replace(trained=Trained(Feedback(*feedback), Crossing(*predictions), loss))

    def _tower(self, step: InFlight) -> Trained:
        assert step.trained
        return step.trained

    def _ask(self, kind: str) -> None:
        """For the tower as it is after all that was sent."""
        link, lanes = self._link, self._lanes
        sent = lanes.submit("send", lambda: link.send(Message({"kind": kind})))
        reply = lanes.wait(lanes.submit("receive", lambda _: link.unpack(link.take()), sent))
        if reply.body is not None and not (self._weights_are_new and self._has_sent_weights):
            rate = self.model.optimizer.learning_rate
            tower_state.assign(self.model, self._job, reply, self.device, keep=rate)
            self._fetched = reply.body
        self._is_out_of_date = bool(self._ahead)

    def before_reading_weights(self) -> None:
        super().before_reading_weights()
        if self._is_fitting and self._is_out_of_date and threading.current_thread() is self._caller:
            self._ask("get")

    def before_writing_weights(self) -> None:
        self.before_reading_weights()  # what is written may be only a part
        self._weights_are_new = True

    def end_epoch(self) -> None:
        with suppress(NoMoreBatches):  # after `stop_training`, the tower has had these already
            while self._ahead:
                self._step()
        super().end_epoch()
        self.before_reading_weights()

    def end_fit(self) -> None:
        self._ask("finish")
        self._link.close(abruptly=False)


def _check_can_be_parted(model: keras.Model, job: Job) -> None:
    to_share = [w for w in model.embed.weights if job.workers > 1 and statistics.declaration_of(w)]
    if found := stages.weights_in_embed(model) + to_share:
        raise ValueError(
            f"`embed` has the weight '{found[0].path}', but only the heterogeneous worker updates "
            "dense weights. Move its layer into the tower."
        )
    layers = [
        one for one in private_api.all_layers(model.tower) if not isinstance(one, keras.Model)
    ]
    if inner := [metric for layer in layers for metric in layer.metrics]:
        raise ValueError(
            f"The tower's own metric '{inner[0].name}' would be updated in another process than "
            "the one that reports it. Give it to `compile`."
        )
