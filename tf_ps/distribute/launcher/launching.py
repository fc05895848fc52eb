"""Starts a job's processes, relays their output, and ends them all."""

import logging
import math
import os
import secrets
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from tf_ps.client.cluster import cluster_at, connection_of
from tf_ps.client.connection import new_id
from tf_ps.client.processes import FAILED_STARTS, data_dir_of
from tf_ps.config.checks import integer, number
from tf_ps.distribute import gpus, roles
from tf_ps.distribute.launcher.machines import Machines, Place, Process, ThisMachine
from tf_ps.distribute.launcher.process_group import PYTHON
from tf_ps.errors import TableError
from tf_ps.jobs.job import RESTART_TOGETHER
from tf_ps.jobs.membership import look_in
from tf_ps.placement import admin
from tf_ps.placement.local_etcd import LocalEtcd
from tf_ps.rpc.credentials import TOKEN, find_tokens

logger = logging.getLogger("tf_ps")

_POLL_SECONDS, _START_SECONDS = 0.05, 120
_RESTARTS_ON_RAY = 3
_READY = b"listening on "
# Ray's processes do not inherit the launcher's environment.
_PASSED_ON = (
    "TF_PS_TIMEOUT",
    "TF_PS_TLS_CA",
    "TF_PS_TLS_CERT",
    "TF_PS_TLS_KEY",
    "TF_PS_READ_TOKEN",
)


def launch(
    command: Sequence[str],
    *,
    servers: int | str | Sequence[str] = 1,
    workers: int = 1,
    heter_workers: int = 0,
    restarts: int | None = None,
    keep_going: bool = False,
    grace: float = 30,
    server_options: Sequence[str] = (),
    data_dir: str | os.PathLike[str] | None = None,
    journal: bool = True,
    ray: str | None = None,
    ray_cpus: float = 0,
    plain_chief: bool = False,
    split_gpus: bool = False,
    replicas: int = 1,
) -> int:
    """Starts a job's servers, and runs a command once for each worker, as `tf-ps launch` does.

    Args:
        command: The program and its arguments.
        servers: How many to start, or the addresses of running ones.
        workers: How many workers to start.
        heter_workers: How many heterogeneous workers to start, with the same command.
        restarts: How many failures in all are met by starting the worker again, or every worker if
            they are synchronous. By default none, or 3 on Ray.
        keep_going: After that, asynchronous workers go on without one that failed.
        grace: The seconds between SIGTERM and SIGKILL when the job is stopped.
        server_options: Flags for `tf-ps server`.
        data_dir: Each server that it starts keeps its journal under this folder, and its rows
            outlast the job. By default they use a temporary one.
        journal: Without one, a dead server is not started again, and ends the job.
        ray: The address of a Ray cluster to run on, or "auto".
        ray_cpus: How many of Ray's CPUs each process reserves.
        plain_chief: The chief's output gets no prefix.
        split_gpus: Each process that runs a tower sees only its share of the GPUs, numbered from 0.
            On Ray, heterogeneous workers always do.
        replicas: With 2 or 3, each row is on that many of the servers that it starts, under an etcd
            of its own.

    Returns:
        0, or the exit status of the first failure.

    Raises:
        ValueError: `command` is not a list of words, or two arguments do not go together.

    Examples:
        >>> import sys
        >>> script = "import tf_ps; tf_ps.distribute.join().barrier()"
        >>> tf_ps.distribute.launch([sys.executable, "-c", script], servers=1, workers=2)
        0
    """
    if isinstance(command, str) or not command:
        raise ValueError(f"`command` must be a list of words, but is {command!r}.")
    counts = {
        "worker": integer("workers", workers, 1, 4096),
        "heter": integer("heter_workers", heter_workers, 0, 4096),
    }
    if restarts is None:
        restarts = _RESTARTS_ON_RAY if ray else 0
    restarts, grace = integer("restarts", restarts, 0, 2**31), number("grace", grace, 0)
    flags = _values_of(server_options)
    if "--data-dir" in flags:
        raise ValueError(
            "Servers cannot share a directory. Give --data-dir to the launcher itself."
        )
    if data_dir is not None and not (journal and isinstance(servers, int)):
        raise ValueError("--data-dir is for the journals of servers that the launcher starts.")
    if integer("replicas", replicas, 1, admin.MOST_REPLICAS) > 1:
        if ray or not isinstance(servers, int):
            raise ValueError(
                "--replicas is for servers that the launcher starts on this machine. For others, "
                "run `tf-ps cluster create`, and give --servers etcd's address."
            )
        if servers < replicas:
            raise ValueError(
                f"{replicas} replicas need as many servers, but --servers is {servers}."
            )
    token = next(iter(find_tokens(TOKEN, flags.get("--token-file"))), None)
    if token is None and isinstance(servers, int):
        token = secrets.token_hex(32)
    with ExitStack() as ending:
        machines = _machines(ray, ray_cpus)
        ending.callback(machines.close)
        if etcd := LocalEtcd(data_dir) if replicas > 1 else None:
            ending.callback(etcd.stop)
        towers = "heter" if heter_workers else "worker"
        own_gpus = split_gpus or bool(ray and heter_workers)
        if not (own_gpus or ray) and counts[towers] > 1 and len(gpus.visible()) > 1:
            logger.info("Each worker sees all GPUs. --split-gpus gives each its own.")
        job = _Supervisor(
            machines, list(command), counts, grace, plain_chief, token, towers, own_gpus
        )
        ending.callback(job.stop)
        if isinstance(servers, int):
            job.start_servers(
                integer("servers", servers, 1, 256), server_options, journal, data_dir, etcd
            )
            if etcd:
                etcd.create_cluster(replicas, None)
                admin.await_settled(etcd.store, lambda _: job.check_servers())
        else:
            job.addresses = roles.addresses(servers)
        return job.run(restarts, keep_going)


def _values_of(options: Sequence[str]) -> dict[str, str]:
    """Each flag, and the word after its `=` or after itself."""
    words = [part for option in options for part in option.split("=", 1)]
    return dict(zip(words, [*words[1:], ""], strict=False))


def _machines(ray: str | None, cpus: float) -> Machines:
    if ray is None:
        return ThisMachine()
    from tf_ps.distribute.launcher.ray_machines import RayMachines

    return RayMachines(ray, number("ray_cpus", cpus, 0))


@dataclass
class _Task:
    role: str
    index: int
    place: Place
    plain: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    process: Process | None = None
    # A server's:
    address: str = field(default="", init=False)
    options: list[str] = field(default_factory=list, init=False)
    failed_starts: int = field(default=0, init=False)

    def __str__(self) -> str:
        return f"{self.role} {self.index}"

    def poll(self) -> int | None:
        """Relays its output, and returns its status once, when it has ended."""
        if self.process is None:
            return None
        lines, status = self.process.poll()
        for descriptor, line in lines:
            if self.role == "server" and line.startswith(_READY):
                self.address, self.failed_starts = line.split()[-1].decode(), 0
                continue
            stream = sys.stdout if descriptor == 1 else sys.stderr
            text = line.decode(errors="replace").removesuffix("\n")
            print(text if self.plain else f"[{self}] {text}", file=stream, flush=True)
        if status is not None:
            self.process = None
        return status


class _Supervisor:
    def __init__(
        self,
        machines: Machines,
        command: list[str],
        counts: dict[str, int],
        grace: float,
        plain_chief: bool,
        token: str | None,
        towers: str,  # the role that runs them
        own_gpus: bool,
    ) -> None:
        # In the environment, since anyone on a machine can read its command lines.
        self._shared = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        self._shared |= {TOKEN: token} if token else {}
        self._restarts_servers = False
        self._machines, self._command, self._counts, self._grace = machines, command, counts, grace
        self.addresses: tuple[str, ...] = ()
        self._run = ""
        self._servers: list[_Task] = []
        self._members: list[_Task] = []
        for role, count in counts.items():
            cores = machines.divide_cores(count) if role == towers else {}
            gpu_users = count if role == towers and own_gpus else 0
            shares = machines.divide_gpus(count) if gpu_users else [{}] * count
            for index, share in enumerate(shares):
                plain = plain_chief and (role, index) == ("worker", 0)
                place = machines.place(role, gpu_users)
                self._members.append(_Task(role, index, place, plain, share | cores))

    def start_servers(
        self,
        count: int,
        options: Sequence[str],
        journal: bool,
        data_dir: str | os.PathLike[str] | None,
        etcd: LocalEtcd | None,
    ) -> None:
        self._restarts_servers = journal or etcd is not None
        numbers = etcd.server_numbers(count) if etcd else range(count)
        self._servers = [_Task("server", i, self._machines.place("server")) for i in numbers]
        for task in self._servers:
            task.options = list(options)
            if etcd:
                task.options += etcd.flags_of(task.index)
                task.environment = etcd.environment
            if journal:
                parent = task.place.scratch() if data_dir is None else os.path.abspath(data_dir)
                task.options.append(f"--data-dir={data_dir_of(parent, task.index)}")
            self._start_server(task)
        # A recovery takes its time.
        deadline = time.monotonic() + (_START_SECONDS if data_dir is None else math.inf)
        for task in self._servers:
            while not task.address:
                if task.poll() is not None or time.monotonic() > deadline:
                    raise TableError(f"Table {task} did not start. Its message, if any, is above.")
                time.sleep(_POLL_SECONDS)
        self.addresses = tuple(task.address for task in self._servers)

    def check_servers(self) -> None:
        for task in self._servers:
            if task.poll() is not None:
                raise TableError(f"Table {task} did not start. Its message, if any, is above.")

    def run(self, restarts: int, keep_going: bool) -> int:
        self._start_all()
        first_failure = 0
        while any(task.process for task in self._members):
            time.sleep(_POLL_SECONDS)
            for task in self._servers:
                if (status := task.poll()) is None:
                    continue
                task.failed_starts += 0 < status < 128  # not by a signal
                if not self._restarts_servers or task.failed_starts >= FAILED_STARTS:
                    logger.error("Table %s ended with status %d. Stopping the job.", task, status)
                    return first_failure or status or 1
                logger.warning("Table %s ended with status %d. Restarting it.", task, status)
                self._start_server(task)
            for task in self._members:
                if not (status := task.poll()):
                    continue
                news = f"{str(task).capitalize()} ended with status {status}."
                # A heterogeneous worker takes the tower with it.
                together = task.role == "heter" or (
                    (restarts or keep_going) and self._must_restart_together()
                )
                if restarts:
                    restarts -= 1
                    logger.warning("%s Restarting %s.", news, "all workers" if together else "it")
                    self._start_all() if together else self._start(task)
                elif keep_going and not together:
                    logger.warning("%s The others go on.", news)
                    first_failure = first_failure or status
                else:
                    logger.error("%s Stopping the job.", news)
                    return first_failure or status
        return first_failure

    def stop(self) -> None:
        """The workers first: they may still push, or save, on their way out."""
        try:
            self._end(self._members)
        finally:
            self._end(self._servers)

    def _start_all(self) -> None:
        self._end(self._members)
        self._run = f"run-{new_id():016x}"
        for task in self._members:
            self._start(task)

    def _start(self, task: _Task) -> None:
        workers, heter = self._counts.values()
        role = roles.Role(task.role, task.index, workers, self.addresses, heter, self._run)
        environment = self._shared | task.environment | roles.to_environment(role)
        environment |= gpus.memory_setting(workers, heter)
        if heter and task.role == "worker":  # TensorFlow would take the tower's GPU memory
            environment[gpus.VISIBLE] = ""
        task.process = task.place.start(self._command, environment, not task.plain)

    def _start_server(self, task: _Task) -> None:
        listen = f"--listen={task.address or f'{task.place.host}:0'}"
        command = [PYTHON, "-m", "tf_ps", "server", listen, "--quiet", *task.options]
        task.process = task.place.start(command, self._shared | task.environment, True)

    def _must_restart_together(self) -> bool:
        connection = connection_of(cluster_at(self.addresses, self._shared.get(TOKEN)))
        return not look_in(connection, self._run, [f"said/{RESTART_TOGETHER}"]).missing

    def _end(self, tasks: Sequence[_Task]) -> None:
        deadline = time.monotonic() + self._grace
        try:
            for task in tasks:
                if task.process:
                    task.process.terminate()
            while any(task.process for task in tasks) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                for task in tasks:
                    task.poll()
        finally:  # a second Ctrl-C cuts the wait short
            for task in tasks:
                if task.process:
                    with suppress(OSError):
                        task.process.kill()
                    task.process = None
