"""`--servers` and `--workers`, with which a command runs itself as a job."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

import tf_ps

if TYPE_CHECKING:
    from tf_ps.jobs.job import Job

servers_option = click.option(
    "--servers",
    metavar="N|ADDRESSES",
    help="Start N servers on this machine, or use those at HOST:PORT,HOST:PORT. By default "
    "TF_PS_SERVERS; else none, so that tables are in this process, or one for several workers.",
)
workers_option = click.option(
    "--workers",
    type=click.IntRange(1),
    help="Train in so many processes on this machine. Under `tf-ps launch`, mpirun, srun or "
    "Kubeflow the job decides.",
)


def count_or_addresses(servers: str) -> int | str:
    return int(servers) if servers.isdecimal() else servers


@contextmanager
def job_of(
    servers: str | None, workers: int | None, heter_workers: int = 0, grace: float = 30
) -> Iterator["Job"]:
    """This process's job, with its servers as the default. Enter it before importing TensorFlow.

    If several processes are asked for and this is not yet one of them, it becomes their launcher,
    runs its own command line in each, and exits with their status.
    """
    from tf_ps.jobs.job import Job, has_own_cluster, make_current

    with tf_ps.distribute.join() as job:
        if has_own_cluster(job):
            if workers not in (None, job.workers) or heter_workers not in (0, job.heter_workers):
                raise click.UsageError(
                    f"This process belongs to a job of {job.workers} workers and "
                    f"{job.heter_workers} heterogeneous ones. Leave their numbers to its launcher."
                )
            yield job
            return
        given = servers or os.environ.get("TF_PS_SERVERS")
        if (workers or 1) > 1 or heter_workers:
            if given and given.isdecimal() and not int(given):
                raise click.UsageError("Several workers need a server, but --servers is 0.")
            context = click.get_current_context(silent=True)
            status = tf_ps.distribute.launch(
                [sys.executable, "-m", "tf_ps", *sys.argv[1:]],
                servers=count_or_addresses(given or "1"),
                workers=workers or 1,
                heter_workers=heter_workers,
                grace=grace,
                plain_chief=True,
                # --device names one of all the GPUs.
                split_gpus=not (context and context.params.get("device")),
                journal=False,  # as with one worker, whose servers have none
            )
            sys.exit(status)
    with (
        _cluster(count_or_addresses(given or "0")) as cluster,
        make_current(Job(cluster=cluster)) as job,
    ):
        yield job


def _cluster(servers: int | str) -> "tf_ps.Cluster":
    if isinstance(servers, str):
        return tf_ps.connect(servers)
    return tf_ps.local_cluster(servers) if servers else tf_ps.embedded()
