"""The gRPC status that stands for each kind of error."""

import logging

import grpc
from google.protobuf.message import DecodeError

from tf_ps.errors import PostponedError, ServerUnavailableError, TableError, UnknownCallError
from tf_ps.rpc.credentials import Denied, Right

logger = logging.getLogger("tf_ps")


def status_of(error: BaseException) -> grpc.StatusCode:
    if isinstance(error, Denied):
        return grpc.StatusCode.PERMISSION_DENIED if error.right else grpc.StatusCode.UNAUTHENTICATED
    if isinstance(error, ValueError | DecodeError):
        return grpc.StatusCode.INVALID_ARGUMENT
    if isinstance(error, ServerUnavailableError):
        return grpc.StatusCode.UNAVAILABLE
    if isinstance(error, UnknownCallError):
        return grpc.StatusCode.UNIMPLEMENTED
    if isinstance(error, TableError | OSError):
        return grpc.StatusCode.FAILED_PRECONDITION
    return grpc.StatusCode.INTERNAL


def error_of(code: int, details: str, reason: int) -> Exception:
    """The reverse, for an outcome of native code."""
    errors = [
        Denied(Right.READ, "Push"),
        ValueError(details),
        PostponedError(details, reason),
        TableError(details),
    ]
    return next((e for e in errors if status_of(e).value[0] == code), RuntimeError(details))


def details_of(error: BaseException) -> str:
    return str(error)[:2000] or type(error).__name__


def log_if_unexpected(error: Exception, method: str) -> None:
    if status_of(error) == grpc.StatusCode.INTERNAL:
        fields = {"event": "failed", "method": method}
        logger.error("A request failed.", exc_info=error, extra=fields)
