"""`tf-ps server`."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tf_ps.cli.options import listening
from tf_ps.cli.options.storage_option import storage_option

if TYPE_CHECKING:
    from tf_ps.storage.files import StorageOptions


@click.command()
@click.option(
    "--listen",
    default="127.0.0.1:7470",
    show_default=True,
    metavar="HOST:PORT",
    help="Port 0 picks a free one.",
)
@click.option(
    "--line-port",
    "data_port",
    type=listening.port_or_off,
    default="0",
    metavar="PORT|off",
    help="A second port, on which pulls and pushes cost less than through gRPC.  "
    "[default: a free one]",
)
@click.option(
    "--data-dir",
    metavar="DIR",
    help="Journal every change here, and recover from it at the start. Without it, the rows end "
    "with the server.",
)
@click.option("--sync", is_flag=True, help="Flush each change to the disk, against power loss.")
@click.option(
    "--compact-after",
    type=listening.size,
    default="64M",
    show_default=True,
    help="Write a snapshot when the journal is larger than this, and than twice the rows.",
)
@click.option(
    "--etcd",
    metavar="etcd://HOST:PORT,.../NAME",
    help="Join this cluster with replicas. `tf-ps cluster --help` has etcd's credentials.",
)
@click.option("--name", help="With --etcd: the same at every start.  [default: its address]")
@click.option(
    "--advertise",
    metavar="HOST:PORT",
    help="With --etcd: where clients and other servers reach it.  [default: --listen]",
)
@listening.security_options
@click.option(
    "--tls-ca",
    metavar="FILE",
    envvar="TF_PS_TLS_CA",
    show_envvar=True,
    help="With --etcd: PEM, of who signs the other servers' certificates.  [default: --tls-cert]",
)
@click.option(
    "--root",
    "roots",
    multiple=True,
    metavar="DIR",
    help="A folder or URL under which the server writes and reads checkpoints itself. Its clients "
    "must see the same files there. Other paths stream through the client.",
)
@storage_option
@click.option(
    "--max-memory",
    type=listening.size,
    help="Refuse new rows beyond this.  [default: 80% of the machine's or the container's]",
)
@click.option("--max-tables", type=click.IntRange(1), default=1024, show_default=True)
@click.option(
    "--max-requests",
    type=click.IntRange(1),
    default=4096,
    show_default=True,
    help="At once. Further ones are told to try again.",
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here.")
@click.option(
    "--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True
)
@click.option(
    "--exit-after-job", is_flag=True, help="Stop once the workers of a job have all finished."
)
@click.option("--quiet", is_flag=True, help="Log warnings and errors only.")
@click.option("--parent-pid", type=int, hidden=True)
def server(
    listen: str,
    data_port: int | None,
    data_dir: str | None,
    sync: bool,
    compact_after: int,
    etcd: str | None,
    name: str | None,
    advertise: str | None,
    tls_ca: str | None,
    token_file: str | None,
    read_token_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    insecure: bool,
    roots: Sequence[str],
    storage_options: "StorageOptions",
    max_memory: int | None,
    max_tables: int,
    max_requests: int,
    metrics: str | None,
    log_format: str,
    exit_after_job: bool,
    quiet: bool,
    parent_pid: int | None,
) -> None:
    """Serve tables until SIGTERM or Ctrl-C."""
    from tf_ps.rpc import credentials
    from tf_ps.server import logs
    from tf_ps.server.calls.handlers import Handlers
    from tf_ps.server.calls.host import Host, SingleHost
    from tf_ps.server.limits import Limits
    from tf_ps.server.roots import Roots
    from tf_ps.server.serve import serve
    from tf_ps.server.service import Service
    from tf_ps.server.wal.directory import Directory
    from tf_ps.server.wal.service import JournaledService

    tls = listening.certificate_of(tls_cert, tls_key)
    if data_dir is None and sync:
        raise click.UsageError("--sync needs --data-dir.")
    if data_dir is not None and (not data_dir or "://" in data_dir):
        raise click.UsageError(f"--data-dir must be a local folder, but is {data_dir!r}.")
    if etcd is None and (name, advertise) != (None, None):
        raise click.UsageError("--name and --advertise need --etcd.")
    if etcd is not None and (data_port is None or exit_after_job):
        raise click.UsageError("--etcd goes with neither --line-port=off nor --exit-after-job.")
    logger = logging.getLogger("tf_ps")
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.handlers[0].setFormatter(logs.formatter(log_format))

    sources = {credentials.TOKEN: token_file, credentials.READ_TOKEN: read_token_file}
    tokens = listening.tokens_of(token_file, read_token_file)
    token_files = [file or os.environ.get(f"{each}_FILE") for each, file in sources.items()]
    of_etcd = [os.environ.get(each) for each in ("TF_PS_ETCD_KEY", "TF_PS_ETCD_PASSWORD_FILE")]
    private = filter(None, (data_dir, tls_cert, tls_key, *token_files, *of_etcd))
    arguments = Roots(roots, private), storage_options, Limits(max_tables, max_requests)

    def journaled(directory: Directory | None) -> JournaledService:
        return JournaledService(directory, *arguments, sync=sync, compact_after=compact_after)

    host: Host
    if etcd is None:
        host = SingleHost(
            Handlers(journaled(Directory(data_dir)) if data_dir else Service(*arguments))
        )
    else:
        from tf_ps.server.replicas.node import Node
        from tf_ps.server.replicas.options import NodeOptions

        token = next(iter(credentials.find_tokens(credentials.TOKEN, token_file)), None)
        if tokens and token is None:
            raise click.UsageError("Servers under etcd call each other with a read-write token.")
        own = (
            credentials.Credentials.find(token, tls_ca or tls.chain)
            if tls
            else credentials.Credentials(token)
        )
        options = NodeOptions(etcd, own, name, advertise, data_dir, sync, insecure)
        host = Node(options, journaled)
    serve(
        host,
        listen,
        insecure=insecure,
        tokens=tokens,
        tls=tls,
        data_port=data_port,
        metrics_address=metrics,
        memory=max_memory,
        parent_pid=parent_pid,
        exit_after_job=exit_after_job,
        on_ready=lambda address: click.echo(f"listening on {address}"),
    )
