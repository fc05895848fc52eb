"""`tf-ps launch` and `tf-ps worker`."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from tf_ps.cli.options.workers import count_or_addresses
from tf_ps.cli.output.tensorflow_output import import_tensorflow


@click.command(context_settings={"show_default": True, "allow_interspersed_args": False})
@click.option(
    "--servers", default="1", metavar="N|ADDRESSES", help="How many to start, or running ones."
)
@click.option(
    "--replicas",
    default=1,
    type=click.IntRange(1, 3),
    help="Keep each row on so many of the servers that it starts. More than 1 needs etcd.",
)
@click.option("--workers", default=1, type=click.IntRange(1))
@click.option("--heter-workers", default=0, type=click.IntRange(0), help="These run the tower.")
@click.option(
    "--restarts",
    type=click.IntRange(0),
    help="How many failures are met by starting the worker again, or all workers if they are "
    "synchronous. By default 0, or 3 on Ray.",
)
@click.option("--keep-going", is_flag=True, help="Asynchronous workers outlive one that failed.")
@click.option("--grace", default=30.0, help="Seconds from SIGTERM to SIGKILL when stopping.")
@click.option(
    "--server-option",
    "server_options",
    multiple=True,
    metavar="FLAG",
    help="For `tf-ps server`, as in --server-option=--root=/models.",
)
@click.option(
    "--data-dir",
    metavar="DIR",
    help="The servers keep their journals under it, and their rows outlast the job. By default "
    "they use a temporary folder.",
)
@click.option(
    "--journal/--no-journal",
    default=True,
    help="With a journal, a server that dies is started again. Without, it ends the job.",
)
@click.option("--split-gpus", is_flag=True, help="Each worker sees only its share of the GPUs.")
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster; `auto` finds a local one.")
@click.option("--ray-cpus", default=0.0, help="How many of Ray's CPUs each process reserves.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def launch(servers: str, command: Sequence[str], **options: Any) -> None:
    """Start table servers, and run COMMAND once for each worker.

    COMMAND learns its place from tf_ps.distribute.join(). The status is the first failure's.
    """
    from tf_ps.distribute import launch as run

    try:
        sys.exit(run(command, servers=count_or_addresses(servers), **options))
    except KeyboardInterrupt:
        sys.exit(130)


@click.command()
def worker() -> None:
    """Run the `worker` or `ps` task of a ParameterServerStrategy that TF_CONFIG names.

    It needs TF_PS_SERVERS, and ends when the chief leaves the job that it joined.
    """
    import os

    from tf_ps.distribute import join, roles

    role = roles.from_environment(os.environ)
    if role is None or role.kind != "tensorflow":
        raise click.UsageError(
            'Set TF_PS_SERVERS, and TF_CONFIG to a "worker" or "ps" task of a cluster that also '
            'has a "chief".'
        )
    import_tensorflow(devices=False)
    join()
