"""Which requests may run on the event loop, where a slow one would delay health checks."""

import asyncio
import json
import threading

import pytest

from tests.server.history import IDENTITY
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.calls.handlers import Handlers
from tf_ps.server.service import Service


@pytest.mark.parametrize("budget", [None, 1000])
def test_a_push_that_may_evict_never_runs_on_the_event_loop(budget):
    threads = set()

    class Watched(Service):
        def apply(self, push):
            threads.add(threading.current_thread())
            super().apply(push)

    service, settings = Watched(), json.dumps({"dim": 1, "retention": {"max_bytes": budget}})
    service.Claim(IDENTITY)
    table = {"name": "t", "create": True, "id": 1, "settings": settings}
    service.OpenTable(pb.OpenTableRequest(identity=IDENTITY, **table))

    async def push_alone():
        handlers = Handlers(service)
        for number in range(1, 40):
            push = pb.PushRequest(table_id=1, sequence=number, keys=bytes(8), counts=bytes(8))
            await handlers.push(push.SerializeToString())

    asyncio.run(push_alone())
    assert (threading.current_thread() in threads) == (budget is None)
