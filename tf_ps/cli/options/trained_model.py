"""What the DIR of a command that uses a trained model names: a model folder, or an online job's."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tf_ps.cli.output.tensorflow_output import import_tensorflow

if TYPE_CHECKING:
    from tf_ps.data import Layout
    from tf_ps.models.runs.click_model import ClickModel
    from tf_ps.storage.files import StorageOptions


def model_argument(command: Callable[..., None]) -> Callable[..., None]:
    phase = click.option(
        "--phase", help="Of an online job's output. By default the first that is published."
    )
    return click.argument("folder", metavar="DIR")(phase(command))


def is_online_output(folder: str) -> bool:
    """Also of a job that has started, and has yet to write anything."""
    from tf_ps.releases.donefiles import FILES, LOCK_FILE

    names = *FILES.values(), LOCK_FILE
    return "://" in folder or any(os.path.exists(os.path.join(folder, name)) for name in names)


def open_model(folder: str, phase: str | None, storage_options: "StorageOptions") -> "ClickModel":
    if "://" not in folder and not os.path.isdir(folder):
        raise click.BadParameter(f"Directory {folder!r} does not exist.", param_hint="'DIR'")
    import_tensorflow()
    from tf_ps.models.runs.click_model import ClickModel
    from tf_ps.models.runs.model_folder import ModelFolder
    from tf_ps.serving.serving_model import newest_release

    if is_online_output(folder):
        release, layout, model = newest_release(folder, phase, storage_options)
        click.echo(f"Using the release {release}.", err=True)
        return ClickModel(layout, model)
    if phase:
        raise click.UsageError(f"--phase is for an online job's output, which {folder} is not.")
    return ModelFolder(Path(folder)).load()


def with_columns(layout: "Layout", names: Sequence[str]) -> tuple["Layout", list[str]]:
    """A layout that has them even if training's files did not, and how it spells them."""
    from tf_ps.data import Column
    from tf_ps.data.formats.names import Header

    def header() -> Header:
        return Header([column.name for column in layout.columns], "The model's data")

    is_by_name = layout.header and layout.format not in ("multislot", "libsvm")
    for name in names if is_by_name else ():
        if name not in header():
            layout = replace(layout, columns=(*layout.columns, Column(name, "ignored")))
    return layout, [layout.columns[header().position(name)].name for name in names]
