"""tf_ps.distribute.join."""

import atexit
import os
import shlex
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from tf_ps.client.cluster import Cluster, connect, connection_of
from tf_ps.config.checks import number
from tf_ps.distribute import gpus, roles
from tf_ps.distribute.roles import Role
from tf_ps.errors import NeedsTlsError, ServerUnavailableError, TableError
from tf_ps.jobs.job import DEFAULT_TIMEOUT, Job, current_job, make_current, membership_of
from tf_ps.jobs.membership import Membership
from tf_ps.rpc.addresses import is_loopback

SERVER_OPTIONS = "TF_PS_SERVER_OPTIONS"


def join(
    role: str | None = None,
    *,
    index: int | None = None,
    workers: int | None = None,
    servers: str | Sequence[str] | None = None,
    heter_workers: int = 0,
    name: str = "",
    timeout: float = DEFAULT_TIMEOUT,
    server_options: Sequence[str] = (),
) -> Job:
    """Takes this process's place in its job, and makes the job's servers the default for tables.

    Without arguments, the place comes from `tf-ps launch`, TF_CONFIG, PaddlePaddle's variables, the
    MPI rank or `srun`, whichever is set. With none of them, or with one task, the job is this
    process alone. On a server this never returns: the process serves until the workers have
    finished, and exits.

    Args:
        role: "server", "chief", "worker" or "heter". The chief is worker 0.
        index: This process's number among those of its role.
        workers: How many workers the job has.
        servers: Their addresses, in the same order for all.
        heter_workers: How many heterogeneous workers it has.
        name: Keeps apart jobs that run at the same time on the same servers.
        timeout: The seconds to wait for the servers to start, and by default at a barrier.
        server_options: Flags of `tf-ps server`, for a process that turns out to be one. They follow
            those in TF_PS_SERVER_OPTIONS.

    Returns:
        The job. Use it in a `with` block, so that a failure is told from a finish.

    Raises:
        ValueError: The arguments or the variables give only half of a place.
        TableError: This process has joined a job already, or the servers do not start in time.

    Examples:
        >>> with tf_ps.distribute.join() as job:
        ...     job.index, job.workers, job.is_chief
        (0, 1, True)
    """
    timeout = number("timeout", timeout, 0, open_="(")
    if membership_of(current_job()) is not None:
        raise TableError(f"This process has joined a job already: {current_job()}.")
    if role is not None:
        servers = servers or os.environ.get("TF_PS_SERVERS") or None
        place: Role | None = roles.explicit(role, index, workers, servers, heter_workers)
    elif (index, workers, servers, heter_workers) != (None, None, None, 0):
        raise ValueError("`index`, `workers`, `servers` and `heter_workers` need a `role` too.")
    else:
        place = roles.from_environment(os.environ)
    if place is None:
        return make_current(Job(timeout=timeout))
    if place.kind == "server":
        _become_server(place.servers[place.index], server_options)

    os.environ.update(gpus.memory_setting(place.workers, place.heter_workers))
    cluster = _await_servers(place.servers, timeout)
    try:
        if place.kind == "tensorflow":
            from tf_ps.distribute.sync.strategies import serve_tensorflow

            serve_tensorflow(cluster, name)
            sys.exit(0)
        membership = None
        if place.kind != "evaluator":
            member = place.index + (place.workers if place.kind == "heter" else 0)
            members = place.workers + place.heter_workers
            membership = Membership(
                connection_of(cluster), place.run or name, member, members, unique=bool(place.run)
            )
    except BaseException:
        cluster.close()
        raise
    counts = place.index, place.workers, place.heter_workers
    job = Job(place.kind, *counts, cluster=cluster, attendance=membership, timeout=timeout)
    atexit.register(lambda: job.close(failed=hasattr(sys, "last_value")))
    return make_current(job)


def _await_servers(addresses: Sequence[str], timeout: float) -> Cluster:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return connect(addresses)
        except ServerUnavailableError as error:
            if isinstance(error, NeedsTlsError) or time.monotonic() > deadline:
                raise


def _become_server(address: str, options: Sequence[str]) -> NoReturn:
    """In a fresh image, which gives back the memory of whatever the script has imported."""
    if isinstance(options, str):
        raise TypeError(f"`server_options` must be a list of flags, but is the text {options!r}.")
    try:
        options = [*shlex.split(os.environ.get(SERVER_OPTIONS, "")), *options]
    except ValueError as error:
        raise ValueError(
            f"{SERVER_OPTIONS} must be flags as a shell reads them: {error}."
        ) from None
    host, _, port = address.rpartition(":")
    # The others' name for this machine may be a service's, which cannot be bound here.
    listen = address if is_loopback(host) else f"0.0.0.0:{port}"
    flagged = {option.partition("=")[0] for option in options} & {
        "--insecure",
        "--tls-cert",
        "--listen",
    }
    if not (is_loopback(host) or flagged or os.environ.get("TF_PS_TLS_CERT")):
        raise ValueError(
            f"This process is the table server at {address}, which other machines can reach. Give "
            "every process of the job TF_PS_TOKEN_FILE, TF_PS_TLS_CERT, TF_PS_TLS_KEY and "
            f"TF_PS_TLS_CA, or on a trusted network {SERVER_OPTIONS}=--insecure."
        )
    sys.stdout.flush()
    sys.stderr.flush()
    flags = [f"--listen={listen}", "--exit-after-job", *options]
    os.execv(sys.executable, [sys.executable, "-m", "tf_ps", "server", *flags])
