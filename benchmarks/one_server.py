"""A table server on this machine."""

import secrets
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import tf_ps
from tf_ps.client.processes import ServerProcesses

CERTIFY = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
    "-subj /CN=tf_ps -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
)


class Server(NamedTuple):
    address: str
    pid: int
    credentials: dict  # for tf_ps.connect


def add_options(parser):
    parser.add_argument("--grpc-only", action="store_true", help="as behind a proxy")
    parser.add_argument("--secure", action="store_true", help="with TLS and a token")
    parser.add_argument("--journal", action="store_true", help="with a data directory")


@contextmanager
def one_server(options):
    """Connects to it. `options` are those of `add_options`."""
    with tempfile.TemporaryDirectory() as folder:
        flags, credentials = ["--line-port=off"] * options.grpc_only, {}
        if options.secure:
            subprocess.run(CERTIFY.split(), cwd=folder, check=True, capture_output=True)
            credentials = {"token": secrets.token_hex(), "tls_ca": f"{folder}/certificate.pem"}
            Path(folder, "token").write_text(credentials["token"])
            flags += [f"--tls-cert={folder}/certificate.pem", f"--tls-key={folder}/key.pem"]
            flags += [f"--token-file={folder}/token"]
        server = ServerProcesses(1, flags, folder if options.journal else None)
        try:
            with tf_ps.connect(server.addresses, **credentials):
                yield Server(server.addresses[0], server.processes[0].pid, credentials)
        finally:
            server.stop()
