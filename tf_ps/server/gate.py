"""What every call passes on its way in and out: tokens, limits, receipts, statuses and metrics."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from tf_ps.errors import ServerUnavailableError
from tf_ps.server.access import Denied, Right, Tokens
from tf_ps.server.handlers import Handlers
from tf_ps.server.meeting import MEETING
from tf_ps.server.service import SERVICE
from tf_ps.server.status import status_of

if TYPE_CHECKING:
    from tf_ps.server.metrics import Metrics

logger = logging.getLogger("tf_ps")

CALL_ID, RECEIPT = "tf-ps-call", "tf-ps-receipt"
_LONGEST_CALL_ID = 64
_DENIALS_EVERY = 10.0  # seconds, so that a stranger cannot fill the log


class Gate(grpc.GenericRpcHandler):
    def __init__(self, handlers: Handlers, tokens: Tokens, metrics: "Metrics | None") -> None:
        self.is_open = False
        self._handlers, self._tokens, self._metrics = handlers, tokens, metrics
        self._journal, self._most = handlers.journal, handlers.service.limits.requests
        self._under_way, self._next_denial = 0, 0.0
        self._routes = {
            f"/{service.full_name}/{method.name}": {
                right: self._route(method.name, service is MEETING, right) for right in Right
            }
            for service in (SERVICE, MEETING)
            for method in service.methods
        }

    def service(self, call: Any) -> Any:
        if (routes := self._routes.get(call.method)) is None:
            return None
        if not self._tokens:
            return routes[Right.WRITE]
        authorization = dict(call.invocation_metadata).get("authorization", "")
        return routes[self._tokens.right_of(authorization)]

    def _route(self, method: str, meeting: bool, right: Right) -> Any:
        denied = right == Right.NONE or (right == Right.READ and (meeting or method == "Push"))
        answer = partial(self._meet if meeting else self._serve, method, right)

        async def handle(message: bytes, context: Any) -> bytes:
            began, status = time.perf_counter(), grpc.StatusCode.CANCELLED
            try:
                if denied:
                    raise Denied(right, method)
                response = await answer(message, context)
                status = grpc.StatusCode.OK
                return response
            except Exception as error:
                status, details = status_of(error), str(error)[:2000] or type(error).__name__
                self._log(error, status, method, context)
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

    async def _meet(self, method: str, right: Right, message: bytes, context: Any) -> bytes:
        """Not counted: a worker keeps one of these open all its life."""
        return await self._handlers.meet(method, message)

    async def _serve(self, method: str, right: Right, message: bytes, context: Any) -> bytes:
        handlers, journal = self._handlers, self._journal
        if not self.is_open:
            raise ServerUnavailableError("This server is recovering")
        if self._under_way >= self._most and not self._frees_others(method, message):
            raise ServerUnavailableError(f"With --max-requests {self._most}, this server is busy")
        is_step = method in ("Pull", "Push")
        metadata: Mapping[str, str] = (
            dict(context.invocation_metadata()) if journal or not is_step else {}
        )
        if journal and RECEIPT in metadata:
            journal.ledger.check(metadata[RECEIPT])
        self._under_way += 1
        try:
            if method == "Pull":
                return await handlers.pull(message, right)
            if method == "Push":
                response = await handlers.push(message)
            else:
                if len(call_id := metadata.get(CALL_ID, "")) > _LONGEST_CALL_ID:
                    raise ValueError(f"{CALL_ID} may have {_LONGEST_CALL_ID} characters.")
                response = await handlers.maintain(method, message, right, call_id)
        finally:
            self._under_way -= 1
        if journal:
            context.set_trailing_metadata(((RECEIPT, journal.receipt),))
        return response

    def _frees_others(self, method: str, message: bytes) -> bool:
        """All places could be held by requests that wait for this very push."""
        has_room = method == "Push" and self._under_way < 2 * self._most
        return has_room and self._handlers.is_next(message)

    def _log(self, error: Exception, status: Any, method: str, context: Any) -> None:
        if status == grpc.StatusCode.INTERNAL:
            logger.exception("A request failed.", extra={"event": "failed", "method": method})
        elif isinstance(error, Denied) and time.monotonic() > self._next_denial:
            self._next_denial = time.monotonic() + _DENIALS_EVERY
            fields = {"event": "denied", "method": method, "client": context.peer()}
            why = "a read-only token" if error.right else "no valid token"
            logger.warning("Refused %s from %s: %s.", method, context.peer(), why, extra=fields)
