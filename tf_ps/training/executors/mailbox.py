"""Carries tensors between a CPU worker and its heterogeneous worker, on a data connection."""

import functools
import itertools
import json
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ps import _native
from tf_ps.compat import private_api
from tf_ps.graph.placement import on_cpu
from tf_ps.graph.tracing import tensors_in
from tf_ps.rpc.pipes import SECONDS_TO_CLOSE


class Message(NamedTuple):
    header: dict[str, Any]
    specs: bytes = b""  # of the body, encoded
    body: Any = None  # a nest of tensors


class Mailbox:
    """One end of the connection. `receive` has no time limit, so others watch for a silent peer."""

    def __init__(self, pipe: _native.Pipe) -> None:
        self._pipe, self.is_closed = pipe, False

    def send(self, message: Message) -> None:
        """Only queues it. After the end, it is dropped."""
        with on_cpu():
            tensors = [tf.io.serialize_tensor(one).numpy() for one in tensors_in(message.body)]
        parts = [message.specs, *tensors]
        first_line = json.dumps([message.header, [len(part) for part in parts]]) + "\n"
        self._pipe.send([first_line.encode(), *parts])

    def receive(self) -> bytes | None:
        """The next message, still packed. None once either end has closed."""
        return self._pipe.receive()

    def close(self) -> None:
        self.is_closed = True
        self._pipe.close(SECONDS_TO_CLOSE)


def unpack(packed: bytes) -> Message:
    start = packed.index(b"\n") + 1
    header, sizes = json.loads(packed[:start])
    bounds = itertools.accumulate(sizes, initial=start)
    parts = (packed[first:end] for first, end in itertools.pairwise(bounds))
    if not (encoded := next(parts)):
        return Message(header)
    specs = specs_in(encoded)
    with on_cpu():
        flat = [
            spec and tf.io.parse_tensor(next(parts), spec.dtype)
            for spec in tf.nest.flatten(specs, expand_composites=True)
        ]
    return Message(header, encoded, tf.nest.pack_sequence_as(specs, flat, expand_composites=True))


@functools.lru_cache(64)
def specs_in(encoded: bytes) -> Any:
    return private_api.decode_specs(encoded)
