"""Carries tensors between processes, through queues in TensorFlow's cluster runtime."""

import functools
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.tracing import tensors_in

_CAPACITY = 2**20  # never reached: each sender bounds its own messages
_SECONDS_TO_CLOSE = 2.0


class Message(NamedTuple):
    header: dict[str, Any]
    specs: bytes = b""  # of the body, encoded
    body: Any = None  # a nest of tensors


def start_server(host: str) -> tf.distribute.Server:
    """On a free port. TensorFlow listens on every interface, whatever the host, until exit."""
    return tf.distribute.Server({"heter": [f"{host}:0"]}, protocol="grpc", config=_config())


def _config() -> Any:
    return tf.compat.v1.ConfigProto(device_count={"GPU": 0})


class Mailbox:
    """A named queue on a server. Its calls block without a limit, and raise tf.errors.OpError.

    A receive that timed out could lose its message, so others watch for a silent peer.
    """

    def __init__(self, target: str, name: str) -> None:
        with tf.Graph().as_default() as graph:
            queue = tf.queue.FIFOQueue(_CAPACITY, [tf.string], shared_name=name)
            self._parts = tf.compat.v1.placeholder(tf.string, [None])
            self._put, self._get = queue.enqueue([self._parts]), queue.dequeue()
            self._shut, self._is_shut = queue.close(), queue.is_closed()
        self._session = tf.compat.v1.Session(target, graph, _config())

    def send(self, message: Message) -> None:
        with on_cpu():
            tensors = [tf.io.serialize_tensor(one).numpy() for one in tensors_in(message.body)]
        parts = [json.dumps(message.header).encode(), message.specs, *tensors]
        self._session.run(self._put, {self._parts: np.array(parts, object)})

    def take(self) -> Any:
        """The next message, still packed."""
        return self._session.run(self._get)

    def is_shut(self) -> bool:
        return bool(self._session.run(self._is_shut))

    def shut(self) -> None:
        """Takes no more messages. Whoever waits for one then gets OutOfRangeError."""
        self._session.run(self._shut)

    def close(self) -> None:
        """Leaves the queue to others."""
        without_hanging(self._session.close)


def unpack(parts: Any) -> Message:
    header, encoded, *tensors = parts
    if not encoded:
        return Message(json.loads(header))
    specs, given = specs_in(encoded), iter(tensors)
    with on_cpu():
        flat = [
            spec and tf.io.parse_tensor(next(given), spec.dtype)
            for spec in tf.nest.flatten(specs, expand_composites=True)
        ]
    body = tf.nest.pack_sequence_as(specs, flat, expand_composites=True)
    return Message(json.loads(header), encoded, body)


@functools.lru_cache(64)
def specs_in(encoded: bytes) -> Any:
    return private_api.decode_specs(encoded)


def without_hanging(call: Callable[[], object]) -> None:
    """For a farewell to a peer that may be gone, or frozen."""

    def attempt() -> None:
        with suppress(tf.errors.OpError, RuntimeError):
            call()

    thread = threading.Thread(target=attempt, name="tf_ps_farewell", daemon=True)
    thread.start()
    thread.join(_SECONDS_TO_CLOSE)
