"""The processes that train together, as one of them sees it."""

import functools
import io
import socket
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tf_ps.client.cluster import Cluster, default_cluster
from tf_ps.errors import TableError
from tf_ps.jobs.meetings import Meetings, is_main_thread
from tf_ps.jobs.membership import Membership
from tf_ps.protos import meeting_pb2 as pb

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
RESTART_TOGETHER = "restart together"

_current: list["Job"] = []


class Job:
    """This process's place among the processes that train together. `join` returns it.

    Leaving its `with` block, or exiting, leaves the job.

    `barrier`, `gather`, `broadcast`, `sum` and `exchange` are for the workers, which must all make
    the same calls in the same order. A `timeout` may be `math.inf`. Another thread can make a
    series of such calls of its own, under other names.

    Args:
        role: "worker", "heter", or under Kubeflow "evaluator", which belongs to no barrier.
        index: Its number among the processes of its role.
        workers: How many workers the job has.
        heter_workers: How many heterogeneous workers it has.
        cluster: The job's servers.
        attendance: Internal: the membership that `join` has registered with the servers.
        timeout: The seconds to wait at a barrier, unless a call says otherwise.

    Attributes:
        rejoined: This process takes the place of one that died while the job went on.

    Examples:
        >>> with tf_ps.distribute.join() as job:
        ...     job.shard(["day1.csv", "day2.csv"]), job.sum("examples", [3]).tolist()
        (['day1.csv', 'day2.csv'], [3])
    """

    def __init__(
        self,
        role: str = "worker",
        index: int = 0,
        workers: int = 1,
        heter_workers: int = 0,
        *,
        cluster: Cluster | None = None,
        attendance: Membership | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.role, self.index, self.workers, self.heter_workers = (
            role,
            index,
            workers,
            heter_workers,
        )
        self.timeout = timeout
        self.rejoined = attendance is not None and attendance.rejoined
        self._cluster, self._membership = cluster, attendance
        self._meetings = None if attendance is None else Meetings(attendance, index, workers)
        self._announced: dict[str, bytes] = {}

    @property
    def is_chief(self) -> bool:
        """Whether this is worker 0, which alone saves."""
        return self.role == "worker" and self.index == 0

    @property
    def cluster(self) -> Cluster:
        """The job's servers, or this process if it has none."""
        return self._cluster or default_cluster()

    @property
    def host(self) -> str:
        """This machine's address on the way to the servers."""
        if not self.cluster.addresses:
            return "127.0.0.1"
        server, _, port = self.cluster.addresses[0].rpartition(":")
        family, kind, *_, address = min(
            socket.getaddrinfo(server.strip("[]") or "127.0.0.1", port, type=socket.SOCK_DGRAM)
        )
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # this sends nothing
            host = probe.getsockname()[0]
        return f"[{host}]" if ":" in host else host

    def shard(self, items: Sequence[T]) -> list[T]:
        """Picks this worker's share of a list.

        Args:
            items: A list that all workers have in the same order.

        Returns:
            Every `workers`-th item, from this worker's index on.

        Raises:
            TypeError: `items` is a string.
        """
        if isinstance(items, str):
            raise TypeError(f"`items` must be a list, but is the text {items!r}.")
        return list(items[self.index :: self.workers] if self.role == "worker" else items)

    def roster(self) -> list[str]:
        """Tells who is alive.

        Returns:
            For each worker and then each heterogeneous one: "absent", "present", "lost", "finished"
            or "failed".
        """
        if self._membership is None:
            return ["present"]
        return [pb.Presence.State.Name(p.state).lower() for p in self._membership.look([]).roster]

    def barrier(
        self, name: str = "barrier", *, timeout: float | None = None, survivors: bool = False
    ) -> None:
        """Waits until all workers are here and their pushes are applied.

        Args:
            name: The same on all workers.
            timeout: In seconds. By default the job's.
            survivors: Goes on without the workers that have died or left.

        Raises:
            TableError: The time is up, or a worker is gone. It names who is missing.
        """
        self.gather(name, b"", timeout=timeout, survivors=survivors)

    def gather(
        self, name: str, value: bytes, *, timeout: float | None = None, survivors: bool = False
    ) -> list[bytes]:
        """A barrier at which each worker gives a value to all.

        Args:
            name: The same on all workers.
            value: This worker's.
            timeout: In seconds. By default the job's.
            survivors: Goes on without the workers that have died or left.

        Returns:
            Every worker's value, in their order.

        Raises:
            TableError: The time is up, a worker is gone, or this process is not a worker.
        """
        if self.role != "worker":
            raise TableError(f"Only workers wait at '{name}', and this is a {self.role} process.")
        if is_main_thread():
            self.cluster._connection.flush()
        if self._meetings is None or self.workers == 1:
            return [value]
        return self._meetings.gather(name, value, self._limit(timeout), survivors)

    def broadcast(self, name: str, value: bytes | None, *, timeout: float | None = None) -> bytes:
        """A barrier at which the chief gives a value to all.

        Args:
            name: The same on all workers.
            value: The chief's counts, and the others may give None.
            timeout: In seconds. By default the job's.

        Returns:
            The chief's value.

        Raises:
            TableError: The time is up, or a worker is gone.
        """
        return self.gather(name, (value or b"") if self.is_chief else b"", timeout=timeout)[0]

    def sum(
        self, name: str, values: ArrayLike, *, timeout: float | None = None, survivors: bool = False
    ) -> NDArray[Any]:
        """A barrier that adds up an array from each worker.

        Args:
            name: The same on all workers.
            values: Numbers, in the same shape on all workers.
            timeout: In seconds. By default the job's.
            survivors: Goes on without the workers that have died or left.

        Returns:
            The sum in that shape, as float64 or int64, with the same bits on all workers.

        Raises:
            ValueError: The shapes differ.
            TableError: The time is up, or a worker is gone.
        """
        mine = np.asarray(values)
        packed = io.BytesIO()
        np.save(packed, mine.astype(np.int64 if mine.dtype.kind in "biu" else np.float64))
        gathered = self.gather(
            name, zlib.compress(packed.getvalue(), 1), timeout=timeout, survivors=survivors
        )
        arrays = [np.load(io.BytesIO(zlib.decompress(each))) for each in gathered]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise ValueError(f"The workers' arrays for '{name}' differ in shape: {sorted(shapes)}.")
        return np.sum(arrays, axis=0)

    def exchange(
        self, name: str, values: Sequence[bytes], *, timeout: float | None = None
    ) -> list[bytes]:
        """A barrier at which each worker sends a value of any size to each.

        Args:
            name: The same on all workers.
            values: `values[i]` goes to worker i.
            timeout: In seconds. By default the job's.

        Returns:
            What each worker sent to this one, in their order.

        Raises:
            ValueError: There is not one value for each worker.
            TableError: The time is up, a worker is gone, or a server restarted meanwhile.
        """
        if len(values) != self.workers:
            raise ValueError(f"There are {self.workers} workers, but {len(values)} values.")
        if self._meetings is None or self.workers == 1:
            return list(values)
        meet = functools.partial(self.gather, name, timeout=timeout)
        return self._meetings.exchange(name, values, self.cluster._connection.servers, meet)

    def announce(self, name: str, value: bytes = b"") -> None:
        """Leaves a value for any process of the job to read, without waiting for them.

        Args:
            name: For `wait_for`.
            value: What that returns.
        """
        self._announced[name] = value
        if self._meetings is not None:
            self._meetings.announce(name, value)

    def wait_for(
        self, name: str, *, sender: int | None = None, timeout: float | None = None
    ) -> bytes:
        """Waits for what another process announces.

        Args:
            name: As given to `announce`.
            sender: Its place in `roster()`. If it is given, its end stops the wait at once.
            timeout: In seconds. By default the job's.

        Returns:
            The announced value.

        Raises:
            TableError: The time is up, the sender is gone, or this process is alone.
        """
        if name in self._announced:
            return self._announced[name]
        if self._meetings is None:
            raise TableError(f"Nothing was announced as '{name}', and this process is alone.")
        return self._meetings.wait_for(name, sender, self._limit(timeout))

    def restart_together(self) -> None:
        """Tells the launcher that the workers cannot go on, or start again, one without another."""
        self.announce(RESTART_TOGETHER)

    def close(self, failed: bool = False) -> None:
        """Waits for this process's pushes, and leaves. The job's own servers then can exit.

        Args:
            failed: Tells the others that this process failed, and did not finish.
        """
        if self not in _current:
            return
        _current.remove(self)
        if self._cluster is None:
            return
        try:
            with self._cluster:
                finished = False
                try:
                    self._cluster._connection.flush()
                    finished = not failed
                finally:
                    if self._membership is not None:
                        self._membership.leave(failed=not finished)
        except TableError:
            if not failed:  # otherwise the first error is the news
                raise

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(failed=bool(error.code if isinstance(error, SystemExit) else error))

    def __repr__(self) -> str:
        count = self.heter_workers if self.role == "heter" else self.workers
        return f"<tf_ps.distribute.Job {self.role} {self.index} of {count}>"

    def _limit(self, timeout: float | None) -> float:
        return self.timeout if timeout is None else timeout


_alone = Job()


def current_job() -> Job:
    """The job that this process has joined, or one of this process alone."""
    return _current[-1] if _current else _alone


def make_current(job: Job) -> Job:
    _current.append(job)
    return job


def membership_of(job: Job) -> Membership | None:
    """None for a process that is alone."""
    return job._membership


def has_own_cluster(job: Job) -> bool:
    return job._cluster is not None


def joins_others(job: Job) -> bool:
    """It has rejoined, and what the servers hold may be other processes' training."""
    return job.rejoined and job.workers + job.heter_workers > 1


def leader_of(job: Job) -> int:
    """The place in the roster of the first process that trains a tower."""
    return job.workers if job.heter_workers else 0


def is_leader(job: Job) -> bool:
    return job.index == 0 and job.role == ("heter" if job.heter_workers else "worker")
