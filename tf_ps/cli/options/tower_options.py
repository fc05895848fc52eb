"""The flags of `tf-ps train` that place the tower, overlap its steps and profile them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import tf_ps
from tf_ps.cli.options.training_options import step_range

if TYPE_CHECKING:
    from tf_ps.jobs.job import Job


_FLAGS = (
    click.option("--device", help="The tower's, such as GPU:1. By default a GPU if there is one."),
    click.option(
        "--heter-workers",
        default=0,
        type=click.IntRange(0),
        help="Run the tower in so many processes of its own, which the workers feed.",
    ),
    click.option(
        "--pipeline-depth",
        type=click.IntRange(0, 64),
        help="How many batches the CPU may run ahead of the tower. By default 2 with a GPU or a "
        "heterogeneous worker, and otherwise 0.",
    ),
    click.option(
        "--micro-batch-size",
        type=click.IntRange(1, 2**31 - 1),
        help="The tower takes each batch in pieces of this size, and is updated once.",
    ),
    click.option("--profile", is_flag=True, help="Report where each step's time goes."),
    click.option("--log-dir", metavar="DIR", help="Also write that report for TensorBoard."),
    click.option(
        "--trace-steps",
        metavar="FIRST,LAST",
        callback=step_range,
        help="Trace these steps into --log-dir with TensorFlow's profiler.",
    ),
)


def tower_options(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def check_tower_options(options: dict[str, Any], workers: int | None) -> None:
    """Before any process is started."""
    if options["trace_steps"] and not options["log_dir"]:
        raise click.UsageError("--trace-steps needs a --log-dir to write to.")
    if workers and options["heter_workers"] > workers:
        raise click.UsageError("--heter-workers may not exceed --workers, which feed them.")
    own = ("device", "heter_workers", "pipeline_depth", "micro_batch_size", "profile", "log_dir")
    if options["synchronous"] and (given := [name for name in own if options[name]]):
        raise click.UsageError(f"--synchronous does not go with --{given[0].replace('_', '-')}.")


def model_options(options: dict[str, Any], job: "Job") -> dict[str, Any]:
    import tensorflow as tf

    if options["synchronous"] and not job.heter_workers:
        return {}
    device, depth, size = (options[k] for k in ("device", "pipeline_depth", "micro_batch_size"))
    gpus = len(tf.config.list_logical_devices("GPU"))
    if device is None and gpus and job.role == "heter":
        device = f"GPU:{job.index % gpus}"
    if depth is None:
        on_gpu = "GPU" in device.upper() if device else gpus
        depth = tf_ps.Pipeline().depth if on_gpu or job.heter_workers else 0
    is_needed = depth or size or job.heter_workers
    return {"device": device, "pipeline": tf_ps.Pipeline(depth, size) if is_needed else None}


def report_of(options: dict[str, Any]) -> "tf_ps.callbacks.StageReport | None":
    if not (options["profile"] or options["log_dir"]):
        return None
    return tf_ps.callbacks.StageReport(options["log_dir"], trace=options["trace_steps"])
