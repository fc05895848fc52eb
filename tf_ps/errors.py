"""What tf_ps raises, beside ValueError and TypeError for bad arguments and bad data."""


class TableError(RuntimeError):
    """A table, a server or a saved file is not in the state that the call needs.

    Examples:
        >>> try:
        ...     tf_ps.embedded().drop("absent")
        ... except tf_ps.TableError as error:
        ...     print(str(error).split(".")[0])
        There is no table 'absent'
    """


class ServerUnavailableError(TableError, ConnectionError):
    """A server did not answer within the cluster's timeout.

    Examples:
        >>> issubclass(tf_ps.ServerUnavailableError, tf_ps.TableError)
        True
    """


class PostponedError(ServerUnavailableError):
    """A healthy server has sent a request back untouched, for a `Reason` of protos/tf_ps.proto."""

    def __init__(self, message: str, reason: int = 0) -> None:
        super().__init__(message)
        self.reason = reason


class PrimaryChangedError(ServerUnavailableError):
    """A call that writes a file was cut short, and its old server may still be writing."""


class NeedsTlsError(ServerUnavailableError):
    """The server has TLS and the client has not, so waiting will not help."""


class AllocationError(TableError):
    """Memory ran out in the middle of a change, so only part of it was made."""


class NotPermittedError(TableError):
    """The token may only read."""


class UnknownCallError(TableError):
    """The server is older than the call, or is not a tf_ps server."""
