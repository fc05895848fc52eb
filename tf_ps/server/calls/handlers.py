"""Turns requests into calls on the tables, each on the thread that suits it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from tf_ps import _native
from tf_ps.errors import PostponedError
from tf_ps.protos import meeting_pb2
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Denied, Right
from tf_ps.rpc.protocol import COORDINATOR
from tf_ps.server.calls.repeats import Repeats
from tf_ps.server.calls.steps import Steps
from tf_ps.server.coordinator import Coordinator
from tf_ps.server.service import Service, parse_request
from tf_ps.server.wal.journal import term_of_call
from tf_ps.server.wal.service import JournaledService

# After these, small tables' rows are free on the heap, which would keep them from the kernel.
_FREEING = {"Shrink", "Reset", "DropTable", "TakeRows", "EraseRows"}

T = TypeVar("T")


class Handlers:
    """Call `recover`, and then `open`. Until then only `coordinate` works."""

    def __init__(
        self, service: Service, stats: _native.RequestStats | None = None, keeps_jobs: bool = False
    ) -> None:
        """With `keeps_jobs`, what the coordinator knows is journaled too."""
        self.service, self.stats = service, stats or _native.RequestStats()
        self._journaled = service if isinstance(service, JournaledService) else None
        self.journal = self._journaled.journal if self._journaled else None
        jobs = list(self.journal.calls.jobs.values()) if self.journal and keeps_jobs else None
        self.coordinator = Coordinator(jobs)
        in_term = partial(term_of_call.set, self.journal.terms if self.journal else 0)
        self._recording = ThreadPoolExecutor(1, "tf_ps_jobs", in_term)  # one, to keep their order
        self._steps: Steps | None = None
        self._repeats = Repeats()
        self._maintaining, self._has_freed = 0, False
        self._maintenance = ThreadPoolExecutor(32, "tf_ps_maintenance", in_term)
        self._tidying = ThreadPoolExecutor(1, "tf_ps_tidy", in_term)  # never behind a long save

    @property
    def is_open(self) -> bool:
        return self._steps is not None

    def check_open(self) -> None:
        if not self.is_open:
            raise PostponedError("This server is recovering", pb.RECOVERING)
        if self.journal:
            self.journal.native.check_lease()

    @property
    def steps(self) -> Steps:
        assert self._steps
        return self._steps

    async def recover(self) -> None:
        if self._journaled:
            await self._on(self._maintenance, self._journaled.recover)

    def open(self) -> None:
        if self.journal:
            self._repeats.answers.update(self.journal.calls.answers)
        limits, journal = self.service.limits, self.journal.native if self.journal else None
        tables = self.service.hosted.native
        self._steps = Steps(
            _native.Server(tables, journal, self.stats, limits.requests, limits.hold_seconds)
        )

    def close(self) -> None:
        self.coordinator.close()
        if self._steps:
            self._steps.close()

    async def step(self, method: str, right: Right, message: bytes) -> bytes:
        """A Pull, Push or Bundle."""
        return await self.steps.serve(method, right, message)

    async def maintain(self, method: str, right: Right, message: bytes, call_id: str) -> bytes:
        def call() -> bytes:
            request = parse_request(method, message)
            if right != Right.WRITE and not self.service.only_reads(method, request):
                raise Denied(right, _ACTIONS.get(method, method))
            return self.service.call(method, request, call_id).SerializeToString()

        start = partial(self._on, self._maintenance, call)
        self.steps.native.enter()
        self._maintaining += 1
        try:
            return await self._repeats.once(call_id if right == Right.WRITE else "", start)
        finally:
            self.steps.native.leave()
            self._maintaining -= 1
            self._has_freed |= method in _FREEING

    async def coordinate(self, method: str, message: bytes) -> bytes:
        kind = getattr(meeting_pb2, COORDINATOR.methods_by_name[method].input_type.name)
        response = await getattr(self.coordinator, method)(kind.FromString(message))
        if self._journaled and (changes := self.coordinator.take_changes()):
            record = partial(self._journaled.record_jobs, changes)
            await asyncio.shield(self._on(self._recording, record))
        return response.SerializeToString()

    async def tidy(self) -> None:
        self.coordinator.forget_idle()
        await self._on(self._tidying, self.service.clean_up_after_dead_clients)
        if self._has_freed and not self._maintaining:
            self._has_freed = False
            await self._on(self._tidying, _native.release_freed_memory)
        for table in list(self.service.hosted.tables.values()):
            if table.has_budget:
                await self._on(self._tidying, table.report_evictions)

    @staticmethod
    def _on(pool: ThreadPoolExecutor, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(pool, work)


# In a user's words, where the call's name would puzzle.
_ACTIONS = {
    "CanReach": "saving or loading",
    "OpenTable": "making a table",
    "Claim": "the first connection to fresh servers",
    "Reset": "clearing or loading",
    "EraseRows": "removing rows",
    "HoldServingRows": "`tf-ps serve`",
}
