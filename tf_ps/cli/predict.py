"""`tf-ps predict` and `tf-ps export`."""

import csv
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tf_ps.cli.options.data_options import COLUMNS, DataOptions, data_options
from tf_ps.cli.options.storage_option import storage_option
from tf_ps.cli.options.trained_model import model_argument, open_model, with_columns

if TYPE_CHECKING:
    from tf_ps.storage.files import StorageOptions


@click.command()
@model_argument
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--keep", **COLUMNS, help="Print CSV, with these columns before the prediction.")
@data_options(detects=False, trains=False)
def predict(
    folder: str,
    phase: str | None,
    files: Sequence[str],
    keep: Sequence[str] | None,
    data: DataOptions,
) -> None:
    """Print the prediction for each example of FILE, by the model in DIR.

    DIR is the --out folder of `train`, or an online job's output. With several labels, the output
    is CSV with a column for each.
    """
    model = open_model(folder, phase, data.access["storage_options"])
    labels = model.layout.labels
    layout, text = with_columns(model.layout, keep or ())
    batches = data.read(files, layout, batch_size=4096, labels=False, text=text)
    names = [f"prediction_{name}" for name in labels] if len(labels) > 1 else ["prediction"]
    header = [[*(keep or ()), *names]] if keep or len(names) > 1 else []
    out = csv.writer(sys.stdout, lineterminator="\n")
    empty = list(keep or ())
    for predictions, kept in model.predict(batches):
        columns = (
            [[cell.decode(errors="replace") for cell in each] for each in kept.T] if text else []
        )
        out.writerows([*header, *zip(*columns, *predictions.T.astype(str).tolist(), strict=True)])
        header = []
        filled = {name for name, cells in zip(keep or (), columns, strict=True) if any(cells)}
        empty = [name for name in empty if name not in filled]
    if empty:
        click.echo(f"No example has a value of {', '.join(empty)}. Check --keep.", err=True)


@click.command()
@model_argument
@click.argument("destination", metavar="DEST")
@click.option(
    "--inputs",
    type=click.Choice(["columns", "examples", "keys"]),
    default="columns",
    show_default=True,
    help="Raw columns; serialised tf.train.Examples; or what tf_ps.data.read makes of the columns, "
    "which converts to ONNX and LiteRT.",
)
@click.option("--tower-only", is_flag=True, help="Leave the table out; take pooled embeddings.")
@storage_option
def export(
    folder: str,
    phase: str | None,
    destination: str,
    inputs: str,
    tower_only: bool,
    storage_options: "StorageOptions",
) -> None:
    """Write the model in DIR as a SavedModel that needs no tf_ps.

    DIR is the --out folder of `train`, or an online job's output.
    """
    if tower_only and inputs == "examples":
        raise click.UsageError("--inputs examples needs the tables, which --tower-only leaves out.")
    model = open_model(folder, phase, storage_options)
    model.export(destination, inputs, tower_only, storage_options)
    click.echo(f"Exported to {destination}", err=True)
