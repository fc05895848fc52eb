"""A table server on this machine, with or without its data connection."""

from contextlib import contextmanager

import tf_ps
from tf_ps.client.processes import ServerProcesses


@contextmanager
def one_server(grpc_only):
    """Connects to it, and gives its address and process id."""
    server = ServerProcesses(1, ["--line-port=off"] if grpc_only else [])
    try:
        with tf_ps.connect(server.addresses):
            yield server.addresses[0], server.processes[0].pid
    finally:
        server.stop()
