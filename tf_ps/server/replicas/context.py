"""What all of a server's partitions share."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from tf_ps import _native
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.replicas.copies import Copies
from tf_ps.server.replicas.peers import Peers
from tf_ps.server.replicas.view import View

T = TypeVar("T")


@dataclass
class Context:
    view: View
    peers: Peers
    copies: Copies
    data_connections: DataConnections
    stats: _native.RequestStats
    loop: asyncio.AbstractEventLoop
    counts: Counter[str] = field(default_factory=Counter)  # for the metrics
    # One copy is sent at a time, which leaves the training most of the machine.
    sending: threading.Lock = field(default_factory=threading.Lock)

    def on_loop(self, work: Callable[[], T]) -> T:
        async def run() -> T:
            return work()

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()
