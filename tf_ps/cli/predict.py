"""`tf-ps predict` and `tf-ps export`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tf_ps.cli.options.data_options import DataOptions, data_options
from tf_ps.cli.output.tensorflow_output import import_tensorflow

if TYPE_CHECKING:
    from tf_ps.models.click_model import ClickModel

_model_folder = click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


def _load(folder: Path) -> "ClickModel":
    import_tensorflow()
    from tf_ps.models.click_model import ClickModel

    os.environ.pop("TF_PS_SERVERS", None)  # the folder's rows are meant, never a live table's
    return ClickModel.load(folder)


@click.command()
@_model_folder
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@data_options(detects=False, trains=False)
def predict(folder: Path, files: Sequence[str], data: DataOptions) -> None:
    """Print the probability of a click for each example of FILE, by the model in DIR."""
    model = _load(folder)
    from tf_ps.cli.output.training_output import report_skipped
    from tf_ps.data import Progress

    progress = Progress()
    batches = data.read(files, model.layout, batch_size=4096, labels=False, progress=progress)
    for probabilities in model.predict(batches):
        click.echo("\n".join(probabilities.astype(str)))
    report_skipped(progress)


@click.command()
@_model_folder
@click.argument("destination", metavar="DEST")
@click.option("--tower-only", is_flag=True, help="Leave the table out; take pooled embeddings.")
def export(folder: Path, destination: str, tower_only: bool) -> None:
    """Write the model in DIR as a SavedModel that takes raw columns and needs no tf_ps."""
    _load(folder).export(destination, tower_only)
    click.echo(f"Exported to {destination}", err=True)
