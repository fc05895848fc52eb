"""Starts a job's processes, relays their output, and ends them all."""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from tf_ps.cluster.attendance import look_in
from tf_ps.cluster.cluster import cluster_at
from tf_ps.cluster.connection import new_id
from tf_ps.cluster.job import RESTART_TOGETHER
from tf_ps.distribute import roles
from tf_ps.distribute.machines import Machines, Place, Process, ThisMachine
from tf_ps.distribute.process_group import PYTHON
from tf_ps.errors import TableError
from tf_ps.settings.checks import integer, number

logger = logging.getLogger("tf_ps")

_POLL_SECONDS, _START_SECONDS = 0.05, 120
_RESTARTS_ON_RAY = 3
_READY = b"listening on "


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
    ray: str | None = None,
    ray_cpus: float = 0,
    plain_chief: bool = False,
) -> int:
    """Runs `command` once for each worker, and returns 0 or the first failure's status.

    Args:
        servers: How many to start, or the addresses of running ones.
        restarts: How many failures in all are met by starting the worker again, or every worker if
            they are synchronous. By default none, or 3 on Ray.
        keep_going: After that, asynchronous workers go on without one that failed.
        grace: The seconds between SIGTERM and SIGKILL when the job is stopped.
        server_options: Flags for `tf-ps server`.
        ray: The address of a Ray cluster to run on, or "auto".
        ray_cpus: How many of Ray's CPUs each process reserves.
        plain_chief: The chief's output gets no prefix.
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
    with ExitStack() as ending:
        machines = _machines(ray, ray_cpus)
        ending.callback(machines.close)
        job = _Supervisor(machines, list(command), counts, grace, plain_chief)
        ending.callback(job.stop)
        if isinstance(servers, int):
            job.start_servers(integer("servers", servers, 1, 256), server_options)
        else:
            job.addresses = roles.addresses(servers)
        return job.run(restarts, keep_going)


def _machines(ray: str | None, cpus: float) -> Machines:
    if ray is None:
        return ThisMachine()
    from tf_ps.distribute.ray_machines import RayMachines

    return RayMachines(ray, number("ray_cpus", cpus, 0))


@dataclass
class _Task:
    role: str
    index: int
    place: Place
    plain: bool = False
    process: Process | None = None
    address: str = field(default="", init=False)  # a server's

    def __str__(self) -> str:
        return f"{self.role} {self.index}"

    def poll(self) -> int | None:
        """Relays its output, and returns its status once, when it has ended."""
        if self.process is None:
            return None
        lines, status = self.process.poll()
        for descriptor, line in lines:
            if self.role == "server" and line.startswith(_READY):
                self.address = line.split()[-1].decode()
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
    ) -> None:
        self._machines, self._command, self._counts, self._grace = machines, command, counts, grace
        self.addresses: tuple[str, ...] = ()
        self._run = ""
        self._servers: list[_Task] = []
        self._members = [
            _Task(role, index, machines.place(role), plain_chief and (role, index) == ("worker", 0))
            for role, count in counts.items()
            for index in range(count)
        ]

    def start_servers(self, count: int, options: Sequence[str]) -> None:
        self._servers = [_Task("server", i, self._machines.place("server")) for i in range(count)]
        for task in self._servers:
            command = [PYTHON, "-m", "tf_ps", "server", f"--listen={task.place.host}:0", "--quiet"]
            task.process = task.place.start([*command, *options], {}, True)
        deadline = time.monotonic() + _START_SECONDS
        for task in self._servers:
            while not task.address:
                if task.poll() is not None or time.monotonic() > deadline:
                    raise TableError(f"Table {task} did not start. Its message, if any, is above.")
                time.sleep(_POLL_SECONDS)
        self.addresses = tuple(task.address for task in self._servers)

    def run(self, restarts: int, keep_going: bool) -> int:
        self._start_all()
        first_failure = 0
        while any(task.process for task in self._members):
            time.sleep(_POLL_SECONDS)
            for task in self._servers:
                if (status := task.poll()) is not None:
                    logger.error("Table %s ended with status %d. Stopping the job.", task, status)
                    return first_failure or status or 1
            for task in self._members:
                if not (status := task.poll()):
                    continue
                news = f"{str(task).capitalize()} ended with status {status}."
                together = (restarts or keep_going) and self._must_restart_together()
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
        task.process = task.place.start(self._command, roles.to_environment(role), not task.plain)

    def _must_restart_together(self) -> bool:
        connection = cluster_at(self.addresses)._connection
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
