"""TensorFlow's own cluster runtime, set up from a job."""

import os
import time

import tensorflow as tf

import tf_ps.ops  # noqa: F401 (the graphs that a task is sent use these ops)
from tf_ps.client.cluster import Cluster, connection_of
from tf_ps.distribute.sync import partners
from tf_ps.errors import ServerUnavailableError
from tf_ps.jobs.job import Job, current_job
from tf_ps.jobs.membership import look_in
from tf_ps.protos.meeting_pb2 import Presence
from tf_ps.rpc.listening import reserve_port


def synchronous_strategy(job: Job | None = None) -> tf.distribute.Strategy:
    """Makes the strategy under which the job's workers take each step together.

    Call it before TensorFlow runs anything, and build and compile the model in its scope.

    Args:
        job: By default the job that this process has joined, or else this process alone.

    Returns:
        A MultiWorkerMirroredStrategy over the job's workers, or a MirroredStrategy for a lone one.

    Raises:
        RuntimeError: TensorFlow has already run something, in a job of several workers.
        ValueError: The job has heterogeneous workers, or this process is not a worker.

    Examples:
        >>> with tf_ps.distribute.join(), tf_ps.distribute.synchronous_strategy().scope():
        ...     model = tf_ps.models.WideDeep(tf_ps.Table("ads", dim=4, wide=True))
        ...     model.compile("adam", "binary_crossentropy")
        >>> type(model.distribute_strategy).__name__
        'MirroredStrategy'
    """
    job = job or current_job()
    if job.heter_workers or job.role != "worker":
        raise ValueError("A synchronous strategy is for a job of workers alone.")
    if job.workers == 1:
        return tf.distribute.MirroredStrategy()
    job.restart_together()
    strategy = _mirrored_over_job(job)
    partners.connect(job)
    return strategy


def _mirrored_over_job(job: Job) -> tf.distribute.Strategy:
    listed = _tf_config_workers()
    if len(listed) == job.workers and "TF_PS_ROLE" not in os.environ:
        return _mirrored_over(listed, job.index)
    # TensorFlow listens on every address.
    with reserve_port("::" if job.host.startswith("[") else "0.0.0.0") as held:
        own = f"{job.host}:{held.getsockname()[1]}"
        listed = [address.decode() for address in job.gather("addresses", own.encode())]
        return _mirrored_over(listed, job.index)


def _mirrored_over(workers: list[str], index: int) -> tf.distribute.Strategy:
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": workers}),
        task_type="worker",
        task_id=index,
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
        rpc_layer="grpc",
    )
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError as error:
        if "program startup" not in str(error):
            raise
        raise RuntimeError(
            "Call synchronous_strategy() before TensorFlow runs anything or lists its devices."
        ) from None


def _tf_config_workers() -> list[str]:
    tasks = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec().as_dict()
    return [address for kind in ("chief", "master", "worker") for address in tasks.get(kind, [])]


def serve_tensorflow(cluster: Cluster, job: str) -> None:
    """Runs the `worker` or `ps` task that TF_CONFIG names, for a ParameterServerStrategy.

    Returns when the chief of the job on `cluster` has finished.
    """
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    _server = tf.distribute.Server(
        resolver.cluster_spec(),
        job_name=resolver.task_type,
        task_index=resolver.task_id,
        protocol=resolver.rpc_layer or "grpc",
    )
    seen_running = False  # an earlier run's chief may be on record as finished
    while True:
        try:
            roster = look_in(connection_of(cluster), job).roster
        except ServerUnavailableError:
            if seen_running:  # servers that were the job's own have gone with it
                return
            raise
        state = roster[0].state if roster else Presence.ABSENT
        if seen_running and state == Presence.FINISHED:
            return
        seen_running |= state == Presence.PRESENT
        time.sleep(0.5)
