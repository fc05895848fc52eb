"""Connects a job's synchronous workers for their all-reduce."""

import atexit
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing

import tensorflow as tf

from tf_ps import _native
from tf_ps.client.cluster import connection_of
from tf_ps.errors import TableError
from tf_ps.jobs.job import Job
from tf_ps.jobs.roster_watch import losses_in, watch_roster
from tf_ps.rpc import pipes

logger = logging.getLogger("tf_ps")

_SECONDS_TO_DIAL = 10.0

_Pipes = dict[int, _native.Pipe]  # by the other end's rank


def connect(job: Job) -> None:
    """Unless all can, they leave their sums to TensorFlow: a firewall may admit only its ports."""
    if (found := _meet(job)) is None:
        return
    all_reduce = _native.AllReduce(job.index, job.workers, found)
    _native.set_all_reduce(all_reduce)
    atexit.register(_close, all_reduce, os.getpid())
    # By then a worker that was only cut off from the servers has given up on them.
    watch_roster(job, losses_in, connection_of(job.cluster).timeout, lambda _: all_reduce.close())


def _meet(job: Job) -> _Pipes | None:
    """Of two partners, the later one dials."""
    partners = _native.AllReduce.partners_of(job.index, job.workers)
    found: _Pipes = {}
    offer = obstacle = b""
    with ExitStack() as stack:
        try:
            _check_threads()
            listener = pipes.Listener(job.host, connection_of(job.cluster).has_tls)
            offer = stack.enter_context(closing(listener)).offer
        except (OSError, TableError) as error:
            obstacle = f"worker {job.index} cannot take part: {error}".encode()
        if all(offers := job.gather("offers", offer)):
            try:
                found = {rank: _dial(job, rank, offers) for rank in partners if rank < job.index}
            except TableError as error:
                obstacle = str(error).encode()
        if obstacles := [each.decode() for each in job.gather("obstacles", obstacle) if each]:
            logger.info("The workers use TensorFlow's slower all-reduce: %s", obstacles[0])
            return None
        return found | dict(_accept(listener) for rank in partners if rank > job.index)


def _check_threads() -> None:
    """While the op waits, the others may wait for this worker's push, which needs a second."""
    default = 1 if os.getenv("TF_NUM_INTEROP_THREADS") == "1" else len(os.sched_getaffinity(0))
    if (tf.config.threading.get_inter_op_parallelism_threads() or default) < 2:
        raise TableError("TensorFlow has only one thread there to run ops.")


def _dial(job: Job, rank: int, offers: Sequence[bytes]) -> _native.Pipe:
    try:
        pipe = pipes.dial(offers[rank], _SECONDS_TO_DIAL)
    except (OSError, TableError) as error:
        raise TableError(f"worker {job.index} cannot reach worker {rank}: {error}") from None
    pipe.send([str(job.index).encode()])
    return pipe


def _accept(listener: pipes.Listener) -> tuple[int, _native.Pipe]:
    if not (pipe := listener.accept()) or not (caller := pipe.receive()):
        raise TableError("Synchronous training cannot begin: another worker has died.")
    return int(caller), pipe


def _close(all_reduce: _native.AllReduce, owner: int) -> None:
    """Its threads must not be reading while OpenSSL cleans up."""
    if os.getpid() == owner:  # a forked child shares the sockets
        all_reduce.close()
