"""The gRPC status that stands for each kind of error."""

import grpc
from google.protobuf.message import DecodeError

from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.server.access import Denied


def status_of(error: Exception) -> grpc.StatusCode:
    if isinstance(error, Denied):
        return grpc.StatusCode.PERMISSION_DENIED if error.right else grpc.StatusCode.UNAUTHENTICATED
    if isinstance(error, ValueError | DecodeError):
        return grpc.StatusCode.INVALID_ARGUMENT
    if isinstance(error, ServerUnavailableError):
        return grpc.StatusCode.UNAVAILABLE
    if isinstance(error, TableError | OSError):
        return grpc.StatusCode.FAILED_PRECONDITION
    return grpc.StatusCode.INTERNAL
