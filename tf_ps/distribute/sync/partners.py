"""Connects a job's synchronous workers for their all-reduce."""

import atexit
import logging
import os
import threading
import time
from contextlib import ExitStack, closing, suppress

import tensorflow as tf

from tf_ps import _native
from tf_ps.client.cluster import connection_of
from tf_ps.client.job import Job
from tf_ps.errors import TableError
from tf_ps.rpc import pipes

logger = logging.getLogger("tf_ps")

_SECONDS_TO_DIAL = 10.0
_GLANCE, _MOST_MISSES = 2.0, 5


def connect(job: Job) -> None:
    """Unless all can, they leave their sums to TensorFlow: a firewall may admit only its ports."""
    partners, found = _native.AllReduce.partners_of(job.index, job.workers), {}
    with ExitStack() as stack:
        offer = obstacle = b""
        try:
            _check_threads()
            listener = pipes.Listener(job.host, connection_of(job.cluster).has_tls)
            offer = stack.enter_context(closing(listener)).offer
        except (OSError, TableError) as error:
            obstacle = f"worker {job.index} cannot take part: {error}".encode()
        if all(offers := job.gather("offers", offer)):
            try:
                for rank in (rank for rank in partners if rank < job.index):
                    found[rank] = pipes.dial(offers[rank], _SECONDS_TO_DIAL)
                    found[rank].send([str(job.index).encode()])
            except (OSError, TableError) as error:
                obstacle = f"worker {job.index} cannot reach worker {rank}: {error}".encode()
        if obstacle := max(job.gather("obstacles", obstacle)):
            logger.info("The workers use TensorFlow's slower all-reduce: %s", obstacle.decode())
            return
        while len(found) < len(partners):
            if not (pipe := listener.accept()) or not (caller := pipe.receive()):
                raise TableError("Synchronous training cannot begin: another worker has died.")
            found[int(caller)] = pipe
    all_reduce = _native.AllReduce(job.index, job.workers, found)
    _native.set_all_reduce(all_reduce)
    atexit.register(all_reduce.close, pipes.SECONDS_TO_CLOSE)
    threading.Thread(target=_watch, args=[job, all_reduce], name="tf_ps_watch", daemon=True).start()


def _check_threads() -> None:
    """While the op waits, the others may wait for this worker's push, which needs a second."""
    default = 1 if os.getenv("TF_NUM_INTEROP_THREADS") == "1" else len(os.sched_getaffinity(0))
    if (tf.config.threading.get_inter_op_parallelism_threads() or default) < 2:
        raise TableError("TensorFlow has only one thread there to run ops.")


def _watch(job: Job, all_reduce: _native.AllReduce) -> None:
    """A frozen worker closes no connection. One that the servers lose briefly may come back."""
    misses = 0
    with suppress(TableError, ValueError):  # this worker has left the job
        while misses < _MOST_MISSES:
            time.sleep(_GLANCE)
            misses = misses + 1 if {"lost", "failed"} & set(job.roster()) else 0
        all_reduce.close(0)
