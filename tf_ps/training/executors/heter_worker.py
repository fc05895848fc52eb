"""What a heterogeneous worker does in `fit`: it trains the tower for its CPU workers."""

import atexit
import functools
import itertools
import math
import queue
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import keras

from tf_ps.client.cluster import connection_of
from tf_ps.compat import private_api
from tf_ps.distribute.asynchronous.shared_optimizer import shared_optimizer_of
from tf_ps.errors import TableError
from tf_ps.jobs.job import Job
from tf_ps.rpc import pipes
from tf_ps.training.activations import Activations
from tf_ps.training.batch import Batch
from tf_ps.training.executors import mailbox, stages, tower_state
from tf_ps.training.executors.mailbox import Mailbox, Message
from tf_ps.training.executors.stage_threads import Clock, Future, StageThreads
from tf_ps.training.executors.tracing import specs_of, trace
from tf_ps.training.hooks import Hooks, Plan
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.step import Looked, TrainingStep

_ROSTER_SECONDS, _FLUSH_SECONDS = 0.5, 60
_GONE = ("lost", "failed", "finished")


def address_of(index: int) -> str:
    """What it announces: its host, a space, and the offer of its data connections."""
    return f"address of heterogeneous worker {index}"


class _Request(NamedTuple):
    message: Message
    arrived: float
    sender: Mailbox


class _Host:
    """Takes the connections of all fits of this process, and has a thread receive from each."""

    def __init__(self, job: Job) -> None:
        self.requests: queue.SimpleQueue[_Request | Exception] = queue.SimpleQueue()
        self.past: weakref.WeakSet[Mailbox] = weakref.WeakSet()  # of fits that are over
        self.fits = itertools.count()
        self._listener = pipes.Listener(job.host, connection_of(job.cluster).has_tls)
        self._receivers: dict[Mailbox, threading.Thread] = {}
        self._accepting = threading.Thread(target=self._accept, name="tf_ps_accept", daemon=True)
        self._accepting.start()
        atexit.register(self._end)
        job.announce(address_of(job.index), self._listener.offer)

    def _accept(self) -> None:
        while pipe := self._listener.accept():
            box = Mailbox(pipe)
            self._receivers = {
                b: thread for b, thread in self._receivers.items() if thread.is_alive()
            }
            self._receivers[box] = threading.Thread(
                target=self._receive, args=[box], name="tf_ps_receive", daemon=True
            )
            self._receivers[box].start()

    def _receive(self, box: Mailbox) -> None:
        try:
            while (packed := box.receive()) is not None:
                arrived = time.perf_counter()
                self.requests.put(_Request(mailbox.unpack(packed), arrived, box))
            box.close()
        except Exception as error:
            self.requests.put(error)

    def _end(self) -> None:
        self._listener.close()
        self._accepting.join()
        for box, thread in self._receivers.items():
            box.close()
            thread.join()


_host_of = functools.cache(_Host)


class _Serving:
    def __init__(self, model: keras.Model, options: Pipeline, job: Job) -> None:
        self._model, self._job, self._host = model, job, _host_of(job)
        self._fit, self._device = next(self._host.fits), model._split().device
        self._shared = shared_optimizer_of(model)
        # Kept for later fits, until `compile` clears it.
        model.train_function = model.train_function or functools.cache(
            functools.partial(_trace, model, options, self._device)
        )
        self._workers = range(job.index, job.workers, job.heter_workers)
        self._boxes: dict[int, Mailbox] = {}
        self._done: set[int] = set()
        self._states = dict.fromkeys(self._workers, "present")
        self._looked = self._heard = time.monotonic()
        self._x_specs: Any = None
        self._held: list[_Request] = []  # until the first weights are here
        self._threads = StageThreads(Clock(), threaded=True)
        self._last_reply: Future | None = None
        self._last_step: dict[int, float] = {}

    def run(self) -> None:
        try:
            while self._has_work():
                self._threads.check()
                with suppress(queue.Empty):
                    self._accept(self._host.requests.get(timeout=_ROSTER_SECONDS))
                self._begin_if_possible()
            self._finish()
        except Exception as error:
            for worker in self._boxes:
                self._reply(worker, Message({"error": f"{type(error).__name__}: {error}"}))
            raise
        finally:
            self._flush_replies()

    def _active(self) -> list[int]:
        return [w for w in self._workers if w not in self._done and self._states[w] not in _GONE]

    def _look_at_roster(self) -> None:
        if (now := time.monotonic()) > self._looked + _ROSTER_SECONDS:
            self._looked = now
            with suppress(TableError):  # the workers report the servers' faults
                roster = self._job.roster()
                self._states = {worker: roster[worker] for worker in self._workers}

    def _has_work(self) -> bool:
        self._look_at_roster()
        now = time.monotonic()
        absent = [w for w in self._workers if self._states[w] != "present" and w not in self._done]
        if any(self._states[worker] == "present" for worker in self._active()):
            self._heard = now
            return True
        if not self._active() and (self._done or set(self._states.values()) == {"finished"}):
            return False
        if now > self._heard + self._job.timeout:  # long enough to start, or to be restarted
            states = ", ".join(f"worker {worker} is {self._states[worker]}" for worker in absent)
            raise TableError(f"Heterogeneous worker {self._job.index} timed out waiting: {states}.")
        return True

    def _accept(self, request: _Request | Exception) -> None:
        if isinstance(request, Exception):
            raise request
        header = request.message.header
        worker, box = header["worker"], request.sender
        if box in self._host.past:
            return
        if self._boxes.get(worker) is not box:  # also after its restart
            self._boxes[worker] = box
            self._done.discard(worker)
            self._states[worker] = "present"
            self._held = [one for one in self._held if one.message.header["worker"] != worker]
        if header["kind"] in ("finish", "leave"):
            self._done.add(worker)
        if header["kind"] == "leave":
            self._host.past.add(box)
            self._boxes.pop(worker).close()
        elif self._x_specs is None:
            self._held.append(request)
        else:
            self._answer(request)

    def _begin_if_possible(self) -> None:
        """With the weights of the first of its workers, which may have loaded a checkpoint."""
        offers = {
            one.message.header["worker"]: one.message
            for one in reversed(self._held)
            if one.message.header["kind"] == "set"
        }
        if not offers or min(offers) > min(self._active(), default=min(offers)):
            return
        self._begin(offers[min(offers)])
        held, self._held = self._held, []
        for request in held:
            self._answer(request)

    def _begin(self, offer: Message | None) -> None:
        """Of several heterogeneous workers, the first gives the others its weights."""
        job, signal = self._job, f"start of heterogeneous fit {self._fit}"
        x_specs = offer and tower_state.x_specs_in(offer)
        if self._shared and job.index:
            given = job.wait_for(signal, sender=job.workers, timeout=math.inf)
            if offer and not given:
                raise TableError("The chief has no batch to train on, so the tower has no weights.")
            x_specs = private_api.decode_specs(given) if given else None
        if offer:
            self._set(offer)
        elif x_specs is not None:
            stages.build(self._model, x_specs, self._device)
        if self._shared and not job.index:
            job.announce(signal, b"" if x_specs is None else private_api.encode_specs(x_specs))
        if self._shared and x_specs is not None:
            self._shared.resume()
        self._x_specs = x_specs

    def _answer(self, request: _Request) -> None:
        message = request.message
        kind, worker = message.header["kind"], message.header["worker"]
        if kind == "step":
            self._step(worker, request)
        elif kind == "get":
            if self._shared:
                self._shared.pull()
            self._reply(worker, self._state())
        elif kind == "set" and not message.header["first"] and worker == self._job.index:
            self._set(message)

    def _set(self, message: Message) -> None:
        tower_state.assign(self._model, self._job, message, self._device)
        if self._shared:
            self._shared.pull() if self._job.index else self._shared.overwrite()

    def _state(self) -> Message:
        if self._x_specs is None:
            return Message({})
        return tower_state.pack(self._model, self._job, self._x_specs)

    def _step(self, worker: int, request: _Request) -> None:
        message = request.message
        if "rate" in message.header:
            self._model.optimizer.learning_rate = message.header["rate"]
        function, specs = self._model.train_function(
            message.specs, Plan(*map(tuple, message.header["hooks"]))
        )
        body = function(message.body)
        end = time.perf_counter()
        # With the time that it stood behind other workers' steps, but not behind its own.
        since = end - max(request.arrived, self._last_step.get(worker, 0))
        self._last_step[worker] = end
        times = {"seconds_of_tower": since, "seconds_held": end - request.arrived}
        self._reply(worker, Message(times, specs, body))

    def _reply(self, worker: int, message: Message) -> None:
        if worker not in self._boxes:
            return
        send = functools.partial(self._boxes[worker].send, message)
        self._last_reply = self._threads.submit("reply", send, fatal=True)

    def _finish(self) -> None:
        if self._x_specs is None:
            self._begin(None)
        if self._shared and self._x_specs is not None:
            self._shared.pause()
            self._wait_for_the_others()
        if self._x_specs is not None:
            self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
        state = self._state()
        for worker in self._done:
            self._reply(worker, state)

    def _wait_for_the_others(self) -> None:
        job, signal = self._job, f"end of heterogeneous fit {self._fit}"
        connection_of(job.cluster).flush()
        job.announce(f"{signal} at {job.index}")
        for index in range(job.heter_workers):
            job.wait_for(f"{signal} at {index}", sender=job.workers + index, timeout=math.inf)

    def _flush_replies(self) -> None:
        """They live in this process, which may exit as soon as `fit` returns."""
        with suppress(Exception):
            if self._last_reply:
                self._threads.wait(self._last_reply)
        self._threads.close()
        deadline = time.monotonic() + _FLUSH_SECONDS
        for worker, box in self._boxes.items():
            self._host.past.add(box)
            while not box.is_closed and time.monotonic() < deadline:
                self._look_at_roster()
                if self._states[worker] != "present":
                    break
                time.sleep(0.005)
            box.close()


def _trace(
    model: keras.Model, options: Pipeline, device: str, encoded: bytes, plan: Plan
) -> tuple[Any, bytes]:
    step = TrainingStep(model, model._split(), options, Hooks(model, plan=plan))

    def dense(given: Any) -> Any:
        looked = Looked(Activations(*given[0]), Batch(*given[1]))
        feedback, predictions, *rest = stages.dense_stage(step, device, looked)[0]
        return tuple(feedback), tuple(predictions), *rest

    with step.hooks.installed():
        function = trace(dense, mailbox.specs_in(encoded))
    return function, private_api.encode_specs(specs_of(function.structured_outputs))


def serve(model: keras.Model, options: Pipeline, job: Job) -> keras.callbacks.History:
    """Returns when its workers' `fit` does, with an empty history."""
    _Serving(model, options, job).run()
    history = keras.callbacks.History()
    history.set_model(model)
    history.on_train_begin()
    return history
