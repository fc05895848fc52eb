"""One server, or under etcd one partition's primary, as grpcio reaches it."""

import math
import random
import secrets
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from tf_ps import _native
from tf_ps.client.connection import abandoned
from tf_ps.client.data_connection import DIAL_SECONDS, DataConnection
from tf_ps.client.routes import Routes
from tf_ps.client.tls_failures import CA_SETTING, advice_on_handshake, hung_up_for_lack_of_tls
from tf_ps.client.waiting import Wait, Waits
from tf_ps.errors import (
    NeedsTlsError,
    NotPermittedError,
    PrimaryChangedError,
    ServerUnavailableError,
    TableError,
    UnknownCallError,
)
from tf_ps.protos import meeting_pb2
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Credentials
from tf_ps.rpc.grpc_channel import RenewableChannel, Stub
from tf_ps.rpc.protocol import (
    BUNDLES_SINCE,
    CALL_ID,
    COORDINATOR,
    LONGEST_WAIT,
    LSN,
    PARTITION,
    REASON,
    SERVICE,
    STEP_CALLS,
)
from tf_ps.rpc.status import status_of

_RESPONSES = {
    method.name: getattr(module, method.output_type.name)
    for service, module in ((SERVICE, pb), (COORDINATOR, meeting_pb2))
    for method in service.methods
}
# The others may read or write every row. Their deadline is long, and pings notice a frozen server.
_SHORT_CALLS = {
    *(*STEP_CALLS, "Identify", "Claim", "OpenTable", "ListTables", "CanReach"),
    *("Lock", "Unlock", "ReadRows", "ReadDeletions"),
    *(set(COORDINATOR.methods_by_name) - {"Stay"}),
}
# Of the long ones, these need no id to be made twice, or must not get an earlier answer.
_PLAIN_CALLS = {"DescribeTable", "Stay"}
_LONG_SECONDS = 6 * 3600
_TIMEOUTS_WHILE_AT_WORK = 60
_MOST_BREAKS = 20  # of one long call, which may be what kills the server
_IMPATIENT_SECONDS = 1.0
_GLANCE = 0.1

_Code = grpc.StatusCode
_CODES = {code.value[0]: code for code in _Code}
# A server before protocol 4 gives no reason but by these.
_REASONS_IN_WORDS = {
    "is being loaded": pb.LOADING,
    "is recovering": pb.RECOVERING,
    "is busy": pb.BUSY,
    "lacks the part of worker": pb.MISSING_PART,
}


T = TypeVar("T")
_Metadata = tuple[tuple[str, str], ...] | None


class _Failure(grpc.RpcError):
    """One that grpcio did not raise, such as that of a request in a bundle."""

    def __init__(self, code: int, details: str, reason: int) -> None:
        self._code, self._details = _CODES.get(code, _Code.UNKNOWN), details
        self._reason = reason

    def trailing_metadata(self) -> tuple[tuple[str, str], ...]:
        return ((REASON, str(self._reason)),) if self._reason else ()

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class Peer:
    def __init__(
        self,
        address: str,
        timeout: float,
        credentials: Credentials,
        channel: _native.Channel,
        server: int,
        routes: Routes | None = None,
    ) -> None:
        self.address, self._timeout, self._authorities = address, timeout, credentials.authorities
        self._has_tls, self._has_token = self._authorities is not None, bool(credentials.token)
        self._has_identified = False
        self._server, self._routes = server, routes
        self.data_connection = DataConnection(channel, server, address, self._has_tls)
        self.waits = Waits(self.data_connection, timeout, expects_refusals=routes is not None)
        self._set_takes_bundles = partial(channel.set_takes_bundles, server)
        self._channel = RenewableChannel(address, self._authorities, timeout)
        self._moved, self._moved_at = threading.Event(), -math.inf
        self._metadata = credentials.metadata | ({PARTITION: str(server)} if routes else {})
        self._latest_lsn: tuple[int, dict[str, str]] = 0, {}  # its position, and its metadata

    def call(self, method: str, request: Message) -> Any:
        return _RESPONSES[method].FromString(self.send(method, request.SerializeToString()))

    def send(self, method: str, request: bytes) -> bytes:
        """Sends it again and again, until it is answered or the timeout has passed."""
        timeout = min(self._timeout, _IMPATIENT_SECONDS) if self.waits.impatient else self._timeout
        expected = LONGEST_WAIT * (method in ("Await", "Tick"))
        with self.waits.waiting(timeout, expected, 0) as wait:
            if method in _SHORT_CALLS:
                response = self._repeat(method, partial(self._attempt, method, request), wait)
            else:
                response = self._repeat_long(method, request, wait, timeout)
        self.waits.note_answer()
        return response

    def carry(self, rpc: _native.Rpc) -> None:
        """Ends a pull, a push or a bundle's requests as they are answered.

        If it raises, the caller must end the rest.
        """
        try:
            with self.waits.waiting(self._timeout, 0, rpc.seconds_on_connection) as wait:
                self._repeat(rpc.method, partial(self._attempt_rpc, rpc), wait)
        except UnknownCallError:
            self._set_takes_bundles(False)
            raise
        self.waits.note_answer()

    def move_to(self, address: str) -> None:
        """What is under way goes there too.

        Nothing may reach the old primary once the new one has answered: it would take the pushes
        that a pull calls settled for ones that it has.
        """
        self.data_connection.move_to(address)
        if address != self.address:
            old = self._channel
            self.address = address
            self._channel = RenewableChannel(address, self._authorities, self._timeout)
            old.close()
        moved, self._moved, self._moved_at = self._moved, threading.Event(), time.monotonic()
        moved.set()

    def open_data_connection_if_due(self) -> None:
        self.data_connection.open_if_due(self._ask_for_data_connection)

    def close(self) -> None:
        self._channel.close()

    def _ask_for_data_connection(self) -> pb.LineOffer | None:
        try:
            return pb.LineOffer.FromString(self._attempt("OpenLine", b"", DIAL_SECONDS, {}))
        except grpc.RpcError as error:
            return None if _may_pass(error) else pb.LineOffer()
        except ValueError:  # grpcio's word for a channel that has been closed meanwhile
            return None

    def _repeat(self, method: str, attempt: Callable[[float, dict[str, str]], T], wait: Wait) -> T:
        attempts = 0
        while True:
            moved = self._moved
            try:
                # The first attempt leaves time for another, in case only its answer was lost.
                share = 0.5 if attempts == 0 and method in STEP_CALLS else 1
                left = min(share * self._timeout, wait.deadline - time.monotonic())
                return attempt(left, {})
            except grpc.RpcError as error:
                if method == "Identify" and not (self._has_identified or self._has_tls):
                    self._check_it_takes_plain_clients(error)
                self._pause(error, wait, attempts := attempts + 1, moved)

    def _check_it_takes_plain_clients(self, error: grpc.RpcError) -> None:
        if hung_up_for_lack_of_tls(self.address, error.details() or ""):
            raise NeedsTlsError(
                f"The server at {self.address} uses TLS. Name the authority that signed its "
                f"certificate in {CA_SETTING}. A self-signed certificate is its own authority."
            ) from None

    def _repeat_long(self, method: str, request: bytes, wait: Wait, timeout: float) -> bytes:
        name = {} if method in _PLAIN_CALLS else {CALL_ID: secrets.token_hex(12)}
        attempts = breaks = 0
        while True:
            # This waits for the server, which the call below would do for hours.
            identity = self._repeat("Identify", partial(self._attempt, "Identify", b""), wait)
            protocol = pb.Identity.FromString(identity).protocol
            began, wait.expected, wait.reason = time.monotonic(), _LONG_SECONDS, ""
            moved = self._moved
            try:
                return self._attempt(method, request, _LONG_SECONDS, name)
            except grpc.RpcError as error:
                wait.expected = 0
                was_cut = _may_pass(error) and _reason_of(error) in (pb.NO_REASON, pb.NOT_PRIMARY)
                if was_cut and method == "SavePart" and self._routes:
                    raise PrimaryChangedError(str(self._explain(error))) from None
                if not _is_answer(error):
                    if not protocol or method == "Stay" or (breaks := breaks + 1) > _MOST_BREAKS:
                        raise self._explain(error) from None
                    wait.since, wait.deadline = time.monotonic(), time.monotonic() + timeout
                else:
                    wait.deadline += time.monotonic() - began
                self._pause(error, wait, attempts := attempts + 1, moved)

    def _attempt(self, method: str, request: bytes, seconds: float, extra: dict[str, str]) -> bytes:
        self._note_lsn(self.data_connection.lsn)
        metadata = tuple({**self._metadata, **self._latest_lsn[1], **extra}.items()) or None
        channel = self._channel
        try:
            return self._invoke(channel.stub, method, request, seconds, metadata)
        except (grpc.RpcError, ValueError):  # ValueError: the channel had been closed
            if channel is self._channel:
                raise
            raise _Failure(_Code.UNAVAILABLE.value[0], "It has moved", pb.NOT_PRIMARY) from None

    def _invoke(
        self, stub: Stub, method: str, request: bytes, seconds: float, metadata: _Metadata
    ) -> bytes:
        invoke = stub.methods[method]
        if (given_up := abandoned.get()) is not None:
            call = invoke.future(request, seconds, metadata)
            while not _has_ended(call):
                if given_up.is_set():
                    call.cancel()
                    raise KeyboardInterrupt
            response = call.result()
        elif method == "Pull":
            return invoke(request, seconds, metadata)
        else:
            response, call = invoke.with_call(request, seconds, metadata)
        self._note_lsn(dict(call.trailing_metadata() or ()).get(LSN, ""))
        if method == "Identify":
            self._has_identified = True
            self._set_takes_bundles(pb.Identity.FromString(response).protocol >= BUNDLES_SINCE)
        return response

    def _attempt_rpc(self, rpc: _native.Rpc, seconds: float, extra: dict[str, str]) -> None:
        try:
            rpc.succeed(self._attempt(rpc.method, rpc.request(), seconds, extra))
        except grpc.RpcError as error:
            rpc.note_failed_attempt(error.code().value[0], _reason_of(error))
            raise
        if rpc.method == "Bundle":
            self._end_refused_items(rpc)

    def _end_refused_items(self, bundle: _native.Rpc) -> None:
        for item, code, details, reason in bundle.items():
            if not _may_pass(failure := _Failure(code, details, reason)):
                bundle.remove(item)
                fail(item, self._explain(failure))
        if postponed := bundle.items():
            raise _Failure(*postponed[0][1:])

    def _note_lsn(self, lsn: str) -> None:
        if lsn and (position := int(lsn.split(".")[1])) > self._latest_lsn[0]:
            self._latest_lsn = position, {LSN: lsn}

    def _pause(
        self, error: grpc.RpcError, wait: Wait, attempts: int, moved: threading.Event
    ) -> None:
        """Raises unless another attempt is worth making. `moved` is from before the last."""
        details, now = error.details() or "", time.monotonic()
        if not _may_pass(error):
            raise self._explain(error) from None
        if self._routes:
            if loss := self._routes.loss_in(self._server):
                raise TableError(loss) from None
            self._routes.hurry()
        if not _is_answer(error):
            self._channel.renew()
        if _reason_of(error) in (pb.LOADING, pb.RECOVERING) and not self.waits.impatient:
            longest = wait.since + _TIMEOUTS_WHILE_AT_WORK * self._timeout
            wait.deadline = min(now + self._timeout, longest)
        # With jitter, or all workers would come back to a restarted server at the same instant.
        # A new primary is about to open, however long the old one took to be replaced.
        pause = min(0.01 * attempts**2, 0.5, 0.01 + (now - self._moved_at) / 4)
        pause *= _jitter.uniform(0.5, 1)
        if now + 2 * pause > wait.deadline:
            raise self._explain(error) from None
        said = details[:1].lower() + details[1:]
        silent = error.code() == _Code.DEADLINE_EXCEEDED
        wait.reason = said if _is_answer(error) else "" if silent else "it cannot be reached"
        moved.wait(pause)
        if (given_up := abandoned.get()) is not None and given_up.is_set():
            raise KeyboardInterrupt

    def _explain(self, error: grpc.RpcError) -> Exception:
        code, details = error.code(), error.details() or ""
        if code == _Code.INVALID_ARGUMENT:
            return ValueError(details)
        if code == _Code.UNAVAILABLE and (advice := advice_on_handshake(details)):
            return TableError(f"TLS with {self.address} failed ({details}). {advice}")
        if code == _Code.UNAUTHENTICATED and self._has_token:
            return TableError(
                f"Server {self.address} needs a valid token, and does not know this client's. A "
                "server reads its tokens when it starts."
            )
        if _reason_of(error) == pb.LOADING:
            return ServerUnavailableError(
                f"On {self.address}, {details} still. If the process that was loading it has died, "
                "load it again or clear it."
            )
        if _reason_of(error) == pb.MISSING_PART:
            return TableError(f"{details}, and {self.address} timed out waiting for it.")
        if _may_pass(error) and self._routes:
            return ServerUnavailableError(
                f"{self._routes.absence_of(self._server)} The last attempt, after "
                f"{self._timeout:g} s, was at {self.address} ({details})."
            )
        if _may_pass(error):
            hung_up = code == _Code.UNAVAILABLE and "refused" not in details
            maybe_tls = hung_up and not (self._has_tls or _is_answer(error))
            return ServerUnavailableError(
                f"The table server at {self.address} did not answer within {self._timeout:g} s "
                f"({details}). Check that `tf-ps server` is running there, or raise `timeout`."
                + f" If it uses TLS, give {CA_SETTING}."
                * maybe_tls
            )
        if code == _Code.UNIMPLEMENTED:
            return UnknownCallError(
                f"{self.address} is not a tf_ps server, or is too old: {details}"
            )
        kind = NotPermittedError if code == _Code.PERMISSION_DENIED else TableError
        return kind(f"Server {self.address}: {details}")


def fail(rpc: _native.Rpc, error: Exception) -> None:
    rpc.fail(status_of(error).value[0], str(error))


_jitter = random.Random()  # the shared one is the user's, and seeded


def _has_ended(call: grpc.Future) -> bool:
    try:
        call.exception(_GLANCE)
    except grpc.FutureTimeoutError:
        return False
    return True


def _reason_of(error: grpc.RpcError) -> int:
    if error.code() != _Code.UNAVAILABLE:
        return pb.NO_REASON
    if (given := dict(error.trailing_metadata() or ()).get(REASON)) is not None:
        return int(given)
    details = error.details() or ""
    return next((r for words, r in _REASONS_IN_WORDS.items() if words in details), pb.NO_REASON)


def _is_answer(error: grpc.RpcError) -> bool:
    """Whether the server itself said "not now", so that it is alive and did nothing."""
    return _reason_of(error) != pb.NO_REASON


def _may_pass(error: grpc.RpcError) -> bool:
    code, details = error.code(), error.details() or ""
    if code in (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED):
        return not advice_on_handshake(details)
    # How gRPC reports a connection that ended in the middle of a call depends on the moment.
    if code == _Code.CANCELLED:
        return "Channel closed" not in details
    broke = "Stream removed" in details or "RST_STREAM" in details
    return broke and code in (_Code.UNKNOWN, _Code.INTERNAL)
