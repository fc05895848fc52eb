"""One server, as grpcio reaches it."""

import logging
import time
from typing import Any

import grpc

from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import meeting_pb2
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.handlers import SERVICE
from tf_ps.server.meeting import MEETING
from tf_ps.server.serve import MESSAGE_OPTIONS

logger = logging.getLogger("tf_ps")

# These read or write every row. Their deadline is long, and pings notice a frozen server meanwhile.
_LONG_CALLS = {
    "SetPolicy",
    "DescribeTable",
    "DropTable",
    "Shrink",
    "Reset",
    "WriteRows",
    "TakeRows",
    "BeginExport",
    "CommitExport",
    "SavePart",
    "VerifyPart",
    "LoadPart",
    "Stay",
}
_RESPONSES = {
    method.name: getattr(module, method.output_type.name)
    for service, module in ((SERVICE, pb), (MEETING, meeting_pb2))
    for method in service.methods
}
_LONG_SECONDS = 6 * 3600
_TIMEOUTS_FOR_A_LOAD = 60
_SILENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class Peer:
    def __init__(self, address: str, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        half_ms = int(min(max(500 * timeout, 500), 2**30))
        options = (
            *MESSAGE_OPTIONS,
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.keepalive_time_ms", half_ms),
            ("grpc.keepalive_timeout_ms", 2 * half_ms),
            ("grpc.http2.ping_timeout_ms", 2 * half_ms),
            ("grpc.http2.max_pings_without_data", 0),
        )
        self._channel = grpc.insecure_channel(address, options)
        self._methods = {
            method.name: self._channel.unary_unary(f"/{service.full_name}/{method.name}")
            for service in (SERVICE, MEETING)
            for method in service.methods
        }

    def send(self, method: str, request: bytes) -> bytes:
        """Repeats a call that is safe to repeat, until it is answered or the timeout has passed."""
        start, attempts, patience = time.monotonic(), 0, self._timeout
        while True:
            attempts += 1
            pause = min(0.01 * attempts**2, 0.5)
            try:
                left = min(self._timeout, start + patience - time.monotonic())
                return self._methods[method](request, timeout=left)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise self._explain(error) from None
                if _is_loading(error):
                    waited = time.monotonic() - start
                    patience = min(waited + self._timeout, _TIMEOUTS_FOR_A_LOAD * self._timeout)
                if time.monotonic() + 2 * pause > start + patience:
                    raise self._explain(error) from None
            if attempts == 8:
                logger.warning("Waiting for the table server at %s.", self.address)
            time.sleep(pause)

    def call(self, method: str, request: Any) -> Any:
        response_type = _RESPONSES[method]
        if method not in _LONG_CALLS:
            return response_type.FromString(self.send(method, request.SerializeToString()))
        self.send("Identify", b"")  # waits for the connection, which the call below does not
        try:
            response = self._methods[method](request.SerializeToString(), timeout=_LONG_SECONDS)
        except grpc.RpcError as error:
            raise self._explain(error) from None
        return response_type.FromString(response)

    def close(self) -> None:
        self._channel.close()

    def _explain(self, error: Any) -> Exception:
        code, details = error.code(), error.details()
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return ValueError(details)
        if _is_loading(error):
            return ServerUnavailableError(
                f"On {self.address}, {details} still. If the process that was loading it has died, "
                "load it again or clear it."
            )
        if code == grpc.StatusCode.UNAVAILABLE and "lacks the part of worker" in details:
            return TableError(f"{details}, for which {self.address} waited in vain.")
        if code in _SILENT:
            return ServerUnavailableError(
                f"The table server at {self.address} did not answer within {self._timeout:g} s "
                f"({details}). Check that `tf-ps server` is running there, or raise `timeout`."
            )
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return TableError(f"{self.address} is not a tf_ps server, or is too old: {details}")
        return TableError(f"Server {self.address}: {details}")


def _is_loading(error: Any) -> bool:
    return (error.details() or "").endswith("is being loaded")
