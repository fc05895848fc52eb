"""`tf-ps evaluate`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tf_ps.cli.options.data_options import DataOptions, data_options
from tf_ps.cli.options.trained_model import model_argument, open_model, with_columns
from tf_ps.cli.options.training_options import json_option

if TYPE_CHECKING:
    import tensorflow as tf

    from tf_ps.data import Layout, Progress

group_option = click.option(
    "--group", metavar="COL", help="Also give the AUC within each value of COL, such as the user."
)


def batches_to_score(
    files: Sequence[str],
    layout: "Layout",
    data: DataOptions,
    group: str | None,
    progress: "Progress | None" = None,
) -> "tf.data.Dataset":
    if group and "binary" not in layout.tasks.values():
        raise ValueError("--group gives an AUC, which needs a binary label.")
    layout, text = with_columns(layout, [group] if group else [])
    return data.read(files, layout, batch_size=4096, text=text, progress=progress)


@click.command()
@model_argument
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@group_option
@click.option(
    "--plot",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the ROC and calibration curves into a .png, .svg or .pdf file.",
)
@json_option
@data_options(detects=False, trains=False)
def evaluate(
    folder: str,
    phase: str | None,
    files: Sequence[str],
    group: str | None,
    plot: Path | None,
    as_json: bool,
    data: DataOptions,
) -> None:
    """Score the model in DIR on the labelled examples of FILE.

    DIR is the --out folder of `train`, or an online job's output.
    """
    from tf_ps.cli.output import curves

    if plot:
        curves.check_can_draw(plot)
    model = open_model(folder, phase, data.access["storage_options"])
    from tf_ps.cli.output.training_output import print_summary
    from tf_ps.data import Progress
    from tf_ps.metrics.validation_scores import BinaryScores

    if plot and "binary" not in model.layout.tasks.values():
        raise ValueError("--plot draws the curves of a binary label, and this model has none.")
    progress = Progress()
    scores = model.evaluate(batches_to_score(files, model.layout, data, group, progress))
    counts = {"examples": progress.examples, "skipped_lines": progress.skipped_lines}
    result = scores.result() | counts
    click.echo(json.dumps(result)) if as_json else print_summary(result)
    if plot:
        curves.draw(plot, {n: s for n, s in scores.of_label.items() if isinstance(s, BinaryScores)})
