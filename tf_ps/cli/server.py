"""`tf-ps server`."""

import logging
from collections.abc import Sequence
from typing import Any

import click

from tf_ps.cli.storage_option import storage_option


@click.command()
@click.option(
    "--listen",
    default="127.0.0.1:7470",
    show_default=True,
    metavar="HOST:PORT",
    help="Port 0 picks a free one.",
)
@click.option("--insecure", is_flag=True, help="Allow an address that other machines can reach.")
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
    "--exit-after-job", is_flag=True, help="Stop once the workers of a job have all finished."
)
@click.option("--quiet", is_flag=True, help="Log warnings and errors only.")
@click.option("--parent-pid", type=int, hidden=True)
def server(
    listen: str,
    insecure: bool,
    roots: Sequence[str],
    storage_options: Any,
    exit_after_job: bool,
    quiet: bool,
    parent_pid: int | None,
) -> None:
    """Serve tables until SIGTERM or Ctrl-C. Their rows are in memory, and end with the server."""
    from tf_ps.server.handlers import Handlers
    from tf_ps.server.roots import Roots
    from tf_ps.server.serve import serve
    from tf_ps.server.service import Service

    logger = logging.getLogger("tf_ps")
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.handlers[0].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    serve(
        Handlers(Service(Roots(roots), storage_options)),
        listen,
        insecure=insecure,
        parent_pid=parent_pid,
        exit_after_job=exit_after_job,
        on_ready=lambda address: click.echo(f"listening on {address}"),
    )
