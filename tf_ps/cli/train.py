"""`tf-ps train`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tf_ps.cli.evaluate import group_option
from tf_ps.cli.options.data_options import DataOptions, data_options
from tf_ps.cli.options.model_options import recipe_options
from tf_ps.cli.options.tower_options import check_tower_options, tower_options
from tf_ps.cli.options.training_options import POSITIVE, json_option
from tf_ps.cli.options.workers import job_of, servers_option, workers_option
from tf_ps.cli.output.tensorflow_output import import_tensorflow
from tf_ps.config.recipe import DECAY, MIN_COUNT


@click.command(context_settings={"show_default": True})
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--validation", multiple=True, metavar="FILE", help="Scored after training.")
@group_option
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save the model there, for `evaluate`, `predict`, `export` and --resume.",
)
@click.option(
    "--resume",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Go on with the tables, tower and optimiser in DIR, and save there unless --out is given.",
)
@servers_option
@workers_option
@click.option(
    "--synchronous",
    is_flag=True,
    help="Train synchronously: each step sums the gradients of all workers.",
)
@click.option(
    "--epochs",
    type=POSITIVE,
    help="By default as many as a held-out part of a small log shows to be best, and otherwise 1.",
)
@click.option(
    "--decay",
    type=click.FloatRange(0, 1000),
    help="Regularises: an epoch multiplies every vector by up to exp(-DECAY). By default "
    f"{DECAY:g} for a new model on a small log, and otherwise 0.",
)
@click.option(
    "--min-count",
    type=click.IntRange(1, 10**9),
    help="Regularises: a key that occurs less often gets a wide weight and no vector. By default "
    f"1, or {MIN_COUNT} if the search for the epochs finds that better.",
)
@click.option("--batch-size", default=256, type=POSITIVE, help="For each worker.")
@recipe_options
@tower_options
@json_option
@data_options()
def train(
    files: Sequence[str],
    servers: str | None,
    workers: int | None,
    as_json: bool,
    data: DataOptions,
    **options: Any,
) -> None:
    """Train a ranking model on the click logs in FILE. A large log is streamed."""
    check_tower_options(options, workers)
    if options["group"] and not options["validation"]:
        raise click.UsageError("--group needs --validation files to score.")
    with job_of(servers, workers, options["heter_workers"]) as job:
        import_tensorflow(devices=not (options["synchronous"] and job.workers > 1))
        from tf_ps.cli.output.training_output import print_summary
        from tf_ps.cli.training_run import TrainingRun

        result = TrainingRun(job, files, data, options).run()
    if result is not None:
        click.echo(json.dumps(result)) if as_json else print_summary(result)
