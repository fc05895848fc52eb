"""Turns gRPC calls into calls on the tables, and their errors into statuses."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import grpc

from tf_ps import _native
from tf_ps.protos import meeting_pb2
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.meeting import MEETING, Meeting
from tf_ps.server.replicas import Replicas
from tf_ps.server.service import Service
from tf_ps.server.sessions import Sessions
from tf_ps.server.status import status_of

logger = logging.getLogger("tf_ps")

SERVICE = pb.DESCRIPTOR.services_by_name["TableService"]

# Smaller requests finish sooner than a thread could take them over.
_INLINE_PULL_BYTES, _INLINE_PUSH_BYTES = 32 << 10, 256 << 10
_ALONE_AFTER = 16  # requests in a row

T = TypeVar("T")
Handler = Callable[[bytes], Awaitable[bytes]]


class Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._sessions, self._replicas, self.meeting = Sessions(), Replicas(), Meeting()
        self._last_session = self._in_a_row = 0
        # Two pools, so that long saves never keep a pull waiting.
        self._steps = ThreadPoolExecutor(os.cpu_count(), "tf_ps_step")
        self._maintenance = ThreadPoolExecutor(32, "tf_ps_maintenance")

    async def pull(self, message: bytes) -> bytes:
        request = _native.ReceivedPull(message)
        table_id, name, server, session, after_push, settled = request.envelope
        hosted = self._service.hosted
        table = hosted.find(table_id, name, server).native
        if after_push:
            await self._sessions.get(session, settled).wait_for(after_push)
        respond = partial(request.respond, table, hosted.identity.count)
        inline = self._is_alone(session) or len(message) <= _INLINE_PULL_BYTES
        return await self._run(respond, inline)

    async def push(self, message: bytes) -> bytes:
        request = _native.ReceivedPush(message)
        table_id, name, server, session, number, settled = request.envelope
        hosted = self._service.hosted

        def apply(push: _native.ReceivedPush) -> None:
            push.apply(hosted.find(table_id, name, server).native, hosted.identity.count)

        def apply_sum(parts: list[_native.ReceivedPush]) -> None:
            table = hosted.find(table_id, name, server).native
            apply(_native.ReceivedPush(_native.sum_pushes(parts, table)))

        inline = self._is_alone(session) or len(message) <= _INLINE_PUSH_BYTES

        def run() -> Awaitable[None]:
            if request.replica[3] <= 1:
                return self._run(partial(apply, request), inline)
            return self._replicas.add(
                request, lambda parts: self._run(partial(apply_sum, parts), inline=False)
            )

        await self._sessions.get(session, settled).push(number, run)
        return b""

    async def maintain(self, method: Any, message: bytes) -> bytes:
        def call() -> bytes:
            request = getattr(pb, method.input_type.name).FromString(message)
            return getattr(self._service, method.name)(request).SerializeToString()

        return await asyncio.get_running_loop().run_in_executor(self._maintenance, call)

    async def meet(self, method: Any, message: bytes) -> bytes:
        request = getattr(meeting_pb2, method.input_type.name).FromString(message)
        return (await getattr(self.meeting, method.name)(request)).SerializeToString()

    async def tidy(self) -> None:
        self.meeting.forget_idle()
        self._sessions.forget_idle()
        for table in list(self._service.hosted.tables.values()):
            if table.settings.retention.max_bytes is not None:
                await self._run(table.report_evictions, inline=False)

    def _is_alone(self, session: int) -> bool:
        """A lone client waits for each answer anyway, so a thread would only add its wake-up."""
        self._in_a_row = self._in_a_row + 1 if session == self._last_session else 0
        self._last_session = session
        return self._in_a_row > _ALONE_AFTER

    async def _run(self, work: Callable[[], T], inline: bool) -> T:
        if inline:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._steps, work)

    def for_grpc(self) -> list[grpc.GenericRpcHandler]:
        tables: dict[str, Handler] = {m.name: partial(self.maintain, m) for m in SERVICE.methods}
        tables.update(Pull=self.pull, Push=self.push)
        meeting: dict[str, Handler] = {m.name: partial(self.meet, m) for m in MEETING.methods}
        return [
            grpc.method_handlers_generic_handler(
                service.full_name,
                {name: grpc.unary_unary_rpc_method_handler(_guard(h)) for name, h in calls.items()},
            )
            for service, calls in ((SERVICE, tables), (MEETING, meeting))
        ]


def _guard(handler: Handler) -> Any:
    async def handle(message: bytes, context: Any) -> bytes:
        try:
            return await handler(message)
        except Exception as error:
            if (status := status_of(error)) == grpc.StatusCode.INTERNAL:
                logger.exception("A request failed.")
            await context.abort(status, str(error)[:2000] or type(error).__name__)
            raise

    return handle
