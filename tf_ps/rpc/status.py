"""The gRPC status that stands for each kind of error."""

import logging

import grpc
from google.protobuf.message import DecodeError

from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.rpc.credentials import Denied

logger = logging.getLogger("tf_ps")


def status_of(error: BaseException) -> grpc.StatusCode:
    if isinstance(error, Denied):
        return grpc.StatusCode.PERMISSION_DENIED if error.right else grpc.StatusCode.UNAUTHENTICATED
    if isinstance(error, ValueError | DecodeError):
        return grpc.StatusCode.INVALID_ARGUMENT
    if isinstance(error, ServerUnavailableError):
        return grpc.StatusCode.UNAVAILABLE
    if isinstance(error, TableError | OSError):
        return grpc.StatusCode.FAILED_PRECONDITION
    return grpc.StatusCode.INTERNAL


def details_of(error: BaseException) -> str:
    return str(error)[:2000] or type(error).__name__


def log_if_unexpected(error: Exception, method: str) -> None:
    if status_of(error) == grpc.StatusCode.INTERNAL:
        fields = {"event": "failed", "method": method}
        logger.error("A request failed.", exc_info=error, extra=fields)
