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
@listening.security_options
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
    logger = logging.getLogger("tf_ps")
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.handlers[0].setFormatter(logs.formatter(log_format))

    sources = {credentials.TOKEN: token_file, credentials.READ_TOKEN: read_token_file}
    tokens = listening.tokens_of(token_file, read_token_file)
    token_files = [file or os.environ.get(f"{name}_FILE") for name, file in sources.items()]
    private = filter(None, (data_dir, tls_cert, tls_key, *token_files))
    arguments = Roots(roots, private), storage_options, Limits(max_tables, max_requests)
    service = (
        JournaledService(Directory(data_dir), *arguments, sync=sync, compact_after=compact_after)
        if data_dir
        else Service(*arguments)
    )
    serve(
        Handlers(service),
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
