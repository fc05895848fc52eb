"""What every call passes, in and out: tokens, log sequence numbers, statuses, metrics."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping

import grpc

from tf_ps.errors import PostponedError
from tf_ps.protos.tf_ps_pb2 import Empty
from tf_ps.rpc.credentials import Denied, Right, Tokens
from tf_ps.rpc.protocol import (
    CALL_ID,
    COORDINATOR,
    LSN,
    PARTITION,
    REASON,
    REPLICATION,
    SERVICE,
    STEP_CALLS,
)
from tf_ps.rpc.status import details_of, log_if_unexpected, status_of
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.calls.host import Host

logger = logging.getLogger("tf_ps")

_LONGEST_CALL_ID = 64
_ONLY_FOR_WRITERS = {"Push", "Ping", "Announce", *COORDINATOR.methods_by_name}
_DENIALS_EVERY = 10.0  # seconds, so that a stranger cannot fill the log


class Gate(grpc.GenericRpcHandler):
    def __init__(self, host: Host, tokens: Tokens, data_connections: DataConnections) -> None:
        self._host, self._tokens, self._data_connections = host, tokens, data_connections
        self._next_denial = 0.0
        answers = {
            SERVICE: self._serve,
            COORDINATOR: self._coordinate,
            REPLICATION: self._replicate,
        }
        self._routes = {
            f"/{service.full_name}/{method.name}": {
                right: self._route(method.name, answer, right) for right in Right
            }
            for service, answer in answers.items()
            for method in service.methods
        }

    def service(self, call: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        if (routes := self._routes.get(call.method)) is None:
            return None
        if not self._tokens:
            return routes[Right.WRITE]
        authorization = dict(call.invocation_metadata).get("authorization", "")
        return routes[self._tokens.right_of(authorization)]

    def _route(
        self, method: str, answer: Callable[..., Awaitable[bytes]], right: Right
    ) -> grpc.RpcMethodHandler:
        denied = right == Right.NONE or (right == Right.READ and method in _ONLY_FOR_WRITERS)

        async def handle(message: bytes, context: grpc.aio.ServicerContext) -> bytes:
            began, status = time.perf_counter(), grpc.StatusCode.CANCELLED
            try:
                if denied:
                    raise Denied(right, method)
                response = await answer(method, right, message, context)
                status = grpc.StatusCode.OK
                return response
            except Exception as error:
                status, details = status_of(error), details_of(error)
                self._log(error, method, context)
                reason = error.reason if isinstance(error, PostponedError) else 0
            finally:
                self._host.stats.count(method, status.value[0], time.perf_counter() - began)
            # Outside the `except`, or the error's frames, request and all, would stay in a cycle.
            del message
            return await context.abort(status, details, ((REASON, str(reason)),))

        # Taken for a stream, a request is refused before its body is read.
        kind = (
            grpc.stream_unary_rpc_method_handler if denied else grpc.unary_unary_rpc_method_handler
        )
        return kind(handle)

    async def _coordinate(
        self, method: str, right: Right, message: bytes, context: grpc.aio.ServicerContext
    ) -> bytes:
        """Outside --max-requests: a worker keeps one of these open all its life."""
        if (handlers := self._host.handlers_for(dict(context.invocation_metadata()))) is None:
            return await self._host.answer(method, right, message)
        return await handlers.coordinate(method, message)

    async def _replicate(
        self, method: str, right: Right, message: bytes, context: grpc.aio.ServicerContext
    ) -> bytes:
        """Outside --max-requests: a busy server must not be taken for a dead one."""
        return await self._host.answer(method, right, message)

    async def _serve(
        self, method: str, right: Right, message: bytes, context: grpc.aio.ServicerContext
    ) -> bytes:
        metadata: Mapping[str, str] = dict(context.invocation_metadata())
        if (handlers := self._host.handlers_for(metadata)) is None:
            return await self._host.answer(method, right, message)
        handlers.check_open()
        journal = handlers.journal
        if journal and LSN in metadata:
            journal.check_lsn(metadata[LSN])
        if method == "OpenLine":
            Empty.FromString(message)
            partition = int(metadata.get(PARTITION, 0)) if self._host.has_partitions else 0
            return self._data_connections.offer(right, partition).SerializeToString()
        if method in STEP_CALLS:
            response = await handlers.step(method, right, message)
        elif len(call_id := metadata.get(CALL_ID, "")) > _LONGEST_CALL_ID:
            raise ValueError(f"{CALL_ID} may have {_LONGEST_CALL_ID} characters.")
        else:
            response = await handlers.maintain(method, right, message, call_id)
        if journal and method != "Pull":
            context.set_trailing_metadata(((LSN, journal.native.lsn),))
        return response

    def _log(self, error: Exception, method: str, context: grpc.aio.ServicerContext) -> None:
        log_if_unexpected(error, method)
        if isinstance(error, Denied) and time.monotonic() > self._next_denial:
            self._next_denial = time.monotonic() + _DENIALS_EVERY
            fields = {"event": "denied", "method": method, "client": context.peer()}
            why = "a read-only token" if error.right else "no valid token"
            logger.warning("Refused %s from %s: %s.", method, context.peer(), why, extra=fields)
