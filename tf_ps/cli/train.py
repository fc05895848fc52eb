"""`tf-ps train` and `tf-ps demo`."""

import json
import math
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tf_ps
from tf_ps.cli.options.data_options import DataOptions, data_options
from tf_ps.cli.options.tower_options import (
    check_tower_options,
    model_options,
    report_of,
    tower_options,
)
from tf_ps.cli.options.training_options import POSITIVE, check_log_dir, json_option
from tf_ps.cli.options.workers import job_of, servers_option, workers_option
from tf_ps.cli.output.tensorflow_output import import_tensorflow

if TYPE_CHECKING:
    from tf_ps.client.job import Job
    from tf_ps.data.layout import Layout
    from tf_ps.models.click_model import ClickModel

_SHUFFLE_BUFFER = 100_000


def _sizes(_context: click.Context, _flag: click.Parameter, given: str) -> list[int]:
    return [POSITIVE(size) for size in given.split(",") if size.strip()]


@click.command(context_settings={"show_default": True})
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--validation", multiple=True, metavar="FILE", help="Scored after training.")
@servers_option
@workers_option
@click.option(
    "--synchronous",
    is_flag=True,
    help="The workers step together, and do not each go their own way.",
)
@click.option("--table", "name", default="features", help="The table's name on the servers.")
@click.option("--epochs", default=1, type=POSITIVE, help="Click models overfit beyond one.")
@click.option("--batch-size", default=256, type=POSITIVE, help="For each worker.")
@click.option("--dim", default=16, type=POSITIVE, help="The width of a key's vector.")
@click.option("--tower", default="256,128,64", callback=_sizes, help="The hidden layers' sizes.")
@click.option("--learning-rate", default=1e-3, type=click.FloatRange(0), help="The tower's.")
@click.option("--table-learning-rate", type=click.FloatRange(0), help="By default, a Table's.")
@click.option(
    "--precision",
    default="float32",
    type=click.Choice(["float32", "float16", "bfloat16"]),
    help="Of the stored vectors.",
)
@click.option("--cvm", is_flag=True, help="Show the model each key's past shows and clicks.")
@click.option("--seed", default=0, type=click.IntRange(0, 2**32 - 1))
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save the model there, for `predict` and `export`.",
)
@tower_options
@json_option
@data_options()
def train(
    files: Sequence[str], servers: str | None, workers: int | None, as_json: bool, **options: Any
) -> None:
    """Train wide&deep on the click logs in FILE, which are streamed."""
    check_tower_options(options, workers)
    with job_of(servers, workers, options["heter_workers"]) as job:
        result = _train(job, files, options.pop("data"), options)
    if result is None:
        return
    from tf_ps.cli.output.training_output import print_summary

    click.echo(json.dumps(result)) if as_json else print_summary(result)


def _train(
    job: "Job", files: Sequence[str], data: DataOptions, options: dict[str, Any]
) -> dict[str, Any] | None:
    """The summary, on the chief."""
    together = options["synchronous"] and job.workers > 1
    import_tensorflow(devices=not together)
    scope = tf_ps.distribute.synchronous_strategy().scope() if together else nullcontext()
    from tf_ps.cli.output.training_output import report_skipped
    from tf_ps.data import Progress
    from tf_ps.models.click_model import ClickModel

    layout, validation, out = data.detect(files), options["validation"], options["out"]
    if job.is_chief:
        if options["cvm"] and options["epochs"] > 1:
            warnings.warn(
                "With --cvm, from the second epoch on an example's own click is in its features.",
                stacklevel=1,
            )
        click.echo(layout.describe(), err=True)
        # Mistakes in these should not wait for the end of training.
        if validation:
            next(iter(data.read(validation, layout, batch_size=1)), None)
        if out:
            ClickModel.check_can_save(out)
        if options["log_dir"]:
            check_log_dir(options["log_dir"])

    with scope:
        model = _build(job, layout, data, options)
    if job.role == "heter":
        model.model.fit()
        return None
    result: dict[str, Any] | None = _fit(job, model, files, data, options)
    if result and job.is_chief:
        if out:
            model.save(out)
        scoring = Progress()
        held_out = validation and data.read(validation, layout, batch_size=4096, progress=scoring)
        result |= model.evaluate(held_out if validation else [])
        report_skipped(scoring)
        result |= {key: model.table.stats()[key] for key in ("rows", "row_bytes")}
    if together:  # TensorFlow takes a worker that has left for one that has failed
        job.barrier("scored", timeout=math.inf)
    return result if job.is_chief else None


def _build(
    job: "Job", layout: "Layout", data: DataOptions, options: dict[str, Any]
) -> "ClickModel":
    import keras

    from tf_ps.models.click_model import ClickModel

    keras.utils.set_random_seed(options["seed"])
    fixed = {key: options[key] for key in ("dim", "seed", "precision")}
    table = tf_ps.Table(options["name"], wide=True, cluster=job.cluster, **fixed)
    if options["table_learning_rate"] is not None:
        table.learning_rate = options["table_learning_rate"]
    # A negative that was kept stands for those that were not.
    show = "sample_weight" if data.negative_rate < 1 and not layout.weight else None
    shape = options["tower"], options["learning_rate"]
    placed = model_options(options, job)
    return ClickModel.build(layout, table, *shape, cvm=options["cvm"], show=show, **placed)


def _fit(
    job: "Job",
    model: "ClickModel",
    files: Sequence[str],
    data: DataOptions,
    options: dict[str, Any],
) -> dict[str, Any]:
    from tf_ps.cli.output.training_output import ProgressBar, report_skipped
    from tf_ps.data import Progress

    reading = Progress()
    batches = data.read(
        files,
        model.layout,
        training=True,
        batch_size=options["batch_size"],
        shuffle_buffer=_SHUFFLE_BUFFER,
        seed=options["seed"],
        progress=reading,
        worker=job.index,
        workers=job.workers,
    )
    report = report_of(options)
    progress, start = ProgressBar(reading, job), time.monotonic()
    with progress.bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your input ran out of data")  # a stream has no length
        model.fit(batches, options["epochs"], [progress, report] if report else [progress])
    report_skipped(reading)
    counts = [progress.examples, reading.skipped_lines, reading.examples, reading.positives]
    totals = job.sum("trained", counts, timeout=math.inf, survivors=True).tolist()
    examples, skipped, in_a_pass, positives = totals
    if not in_a_pass:
        raise ValueError(f"No examples in {', '.join(files)}.")
    Progress(examples=in_a_pass, positives=positives).require_both_classes()
    model.take_shared_weights()
    return {
        "examples": examples,
        "examples_per_s": round(examples / (time.monotonic() - start)),
        "skipped_lines": skipped,
        **({"profile": report.reports} if report else {}),
    }


@click.command()
@servers_option
@json_option
def demo(servers: str | None, as_json: bool) -> None:
    """Train wide&deep on a generated click log."""
    import_tensorflow()
    from tf_ps.models import generated_log

    click.echo("This click log is generated. `tf-ps train FILE` takes a real one.", err=True)
    with tempfile.TemporaryDirectory(prefix="tf_ps-") as scratch:
        training, validation = Path(scratch, "train.csv"), Path(scratch, "validation.csv")
        generated_log.write(training, 200_000, seed=0)
        generated_log.write(validation, 20_000, seed=1)
        arguments = [str(training), f"--validation={validation}", "--table=demo"]
        arguments += [f"--servers={servers}"] * bool(servers) + ["--json"] * as_json
        train.main(arguments, standalone_mode=False)
