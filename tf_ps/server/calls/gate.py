"""What every call passes, in and out: tokens, limits, log sequence numbers, statuses, metrics."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import grpc

from tf_ps.errors import ServerUnavailableError
from tf_ps.protos.tf_ps_pb2 import Empty, LineOffer
from tf_ps.rpc.credentials import Denied, Right, Tokens
from tf_ps.rpc.protocol import CALL_ID, COORDINATOR, LSN, SERVICE, STEP_CALLS
from tf_ps.rpc.status import details_of, log_if_unexpected, status_of
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.calls.handlers import Handlers

if TYPE_CHECKING:
    from tf_ps.server.metrics import Metrics

logger = logging.getLogger("tf_ps")

_LONGEST_CALL_ID = 64
_DENIALS_EVERY = 10.0  # seconds, so that a stranger cannot fill the log


class Gate(grpc.GenericRpcHandler):
    def __init__(
        self,
        handlers: Handlers,
        tokens: Tokens,
        metrics: "Metrics | None",
        data_connections: DataConnections | None,
    ) -> None:
        self.is_open, self.data_connections = False, data_connections
        self._handlers, self._tokens, self._metrics = handlers, tokens, metrics
        self._journal, self._most = handlers.journal, handlers.service.limits.requests
        self._under_way, self._next_denial = 0, 0.0
        self._routes = {
            f"/{service.full_name}/{method.name}": {
                right: self._route(method.name, service is COORDINATOR, right) for right in Right
            }
            for service in (SERVICE, COORDINATOR)
            for method in service.methods
        }

    def service(self, call: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        if (routes := self._routes.get(call.method)) is None:
            return None
        if not self._tokens:
            return routes[Right.WRITE]
        authorization = dict(call.invocation_metadata).get("authorization", "")
        return routes[self._tokens.right_of(authorization)]

    async def serve_data_connection(
        self, method: str, right: Right, message: bytes
    ) -> bytes | None:
        """Declines what fails. It comes again through gRPC, and is counted and explained then."""
        if method == "Push" and right != Right.WRITE:
            return None
        began = time.perf_counter()
        try:
            response = await self._admit(method, right, message, "")
        except Exception as error:
            log_if_unexpected(error, method)
            return None
        if self._metrics:
            self._metrics.observe(method, "OK", time.perf_counter() - began)
        return self._journal.lsn.encode() if self._journal and method == "Push" else response

    def _route(self, method: str, coordinates: bool, right: Right) -> grpc.RpcMethodHandler:
        denied = right == Right.NONE or (right == Right.READ and (coordinates or method == "Push"))
        answer = partial(self._coordinate if coordinates else self._serve, method, right)

        async def handle(message: bytes, context: grpc.aio.ServicerContext) -> bytes:
            began, status = time.perf_counter(), grpc.StatusCode.CANCELLED
            try:
                if denied:
                    raise Denied(right, method)
                response = await answer(message, context)
                status = grpc.StatusCode.OK
                return response
            except Exception as error:
                status, details = status_of(error), details_of(error)
                self._log(error, method, context)
            finally:
                if self._metrics:
                    self._metrics.observe(method, status.name, time.perf_counter() - began)
            # Outside the `except`, or the error's frames, request and all, would stay in a cycle.
            del message
            return await context.abort(status, details)

        # Taken for a stream, a request is refused before its body is read.
        kind = (
            grpc.stream_unary_rpc_method_handler if denied else grpc.unary_unary_rpc_method_handler
        )
        return kind(handle)

    async def _coordinate(
        self, method: str, right: Right, message: bytes, context: grpc.aio.ServicerContext
    ) -> bytes:
        """Not counted: a worker keeps one of these open all its life."""
        return await self._handlers.meet(method, message)

    async def _serve(
        self, method: str, right: Right, message: bytes, context: grpc.aio.ServicerContext
    ) -> bytes:
        if not self.is_open:
            raise ServerUnavailableError("This server is recovering")
        journal, is_step = self._journal, method in STEP_CALLS
        metadata: Mapping[str, str] = (
            dict(context.invocation_metadata()) if journal or not is_step else {}
        )
        if journal and LSN in metadata:
            journal.session_state.check(metadata[LSN])
        if method == "OpenLine":
            Empty.FromString(message)
            offer = (
                LineOffer() if self.data_connections is None else self.data_connections.offer(right)
            )
            return offer.SerializeToString()
        response = await self._admit(method, right, message, metadata.get(CALL_ID, ""))
        if journal and method != "Pull":
            context.set_trailing_metadata(((LSN, journal.lsn),))
        return response

    async def _admit(self, method: str, right: Right, message: bytes, call_id: str) -> bytes:
        if self._under_way >= self._most and not self._frees_others(method, right, message):
            raise ServerUnavailableError(f"With --max-requests {self._most}, this server is busy")
        self._under_way += 1
        try:
            if method == "Pull":
                return await self._handlers.pull(message, right)
            if method == "Push":
                return await self._handlers.push(message)
            if method == "Bundle":
                response, pushes, pulls = await self._handlers.bundle(message, right)
                if self._metrics:
                    self._metrics.count_bundled("Push", pushes)
                    self._metrics.count_bundled("Pull", pulls)
                return response
            if len(call_id) > _LONGEST_CALL_ID:
                raise ValueError(f"{CALL_ID} may have {_LONGEST_CALL_ID} characters.")
            return await self._handlers.maintain(method, message, right, call_id)
        finally:
            self._under_way -= 1

    def _frees_others(self, method: str, right: Right, message: bytes) -> bool:
        """All places could be held by requests that wait for this very push."""
        has_room = right == Right.WRITE and self._under_way < 2 * self._most
        return has_room and self._handlers.is_next(method, message)

    def _log(self, error: Exception, method: str, context: grpc.aio.ServicerContext) -> None:
        log_if_unexpected(error, method)
        if isinstance(error, Denied) and time.monotonic() > self._next_denial:
            self._next_denial = time.monotonic() + _DENIALS_EVERY
            fields = {"event": "denied", "method": method, "client": context.peer()}
            why = "a read-only token" if error.right else "no valid token"
            logger.warning("Refused %s from %s: %s.", method, context.peer(), why, extra=fields)
