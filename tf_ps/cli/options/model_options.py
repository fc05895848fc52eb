"""The flags of `tf-ps train` that say what the model is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import click
from click.core import ParameterSource

from tf_ps.cli.options.data_options import DIALECT, DataOptions, by_column
from tf_ps.cli.options.training_options import POSITIVE
from tf_ps.config.recipe import MODEL_NAMES, Recipe

# These may change from one day to the next.
_OF_THE_RUN = ("learning_rate", "table_learning_rate", "seed")


def _sizes(_context: click.Context, _flag: click.Parameter, given: str) -> list[int]:
    return [POSITIVE(size) for size in given.split(",") if size.strip()]


_FLAGS: dict[str, dict[str, Any]] = {
    "model": {"type": click.Choice(MODEL_NAMES)},
    "table": {"help": "The table's name on the servers."},
    "dim": {"type": POSITIVE, "help": "The width of a key's vector."},
    "column_dim": {
        "metavar": "COL=DIM,...",
        "multiple": True,
        "callback": by_column(POSITIVE),
        "help": "Columns with a table of their own, of this width.",
    },
    "precision": {
        "type": click.Choice(["float32", "float16", "bfloat16", "int8"]),
        "help": "Of the stored vectors.",
    },
    "combiner": {
        "type": click.Choice(["sum", "mean", "sqrtn"]),
        "help": "Pools a list's rows. By default sqrtn, or sum in a format whose ids have weights.",
    },
    "tower": {
        "default": ",".join(map(str, Recipe.tower)),
        "callback": _sizes,
        "help": "The hidden layers' sizes.",
    },
    "dropout": {"type": click.FloatRange(0, 1, max_open=True), "help": "After each hidden layer."},
    "batch_norm": {"is_flag": True, "help": "Normalise each hidden layer over the batch."},
    "experts": {
        "type": click.IntRange(0, 256),
        "help": "Several labels mix so many experts (MMoE), in place of a shared bottom.",
    },
    "cvm": {"is_flag": True, "help": "Show the model each key's past shows and clicks."},
    "learning_rate": {"type": click.FloatRange(0), "help": "The tower's."},
    "table_learning_rate": {
        "type": click.FloatRange(0),
        "help": "The rows'. By default 0.1 for wide weights, and 0.3 for vectors, whose rate "
        "starts three times as high under --decay.",
    },
    "seed": {"type": click.IntRange(0, 2**32 - 1)},
}


def recipe_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, settings in reversed(_FLAGS.items()):
        default = {} if (value := getattr(Recipe, name)) is None else {"default": value}
        command = click.option(_flag(name), **default | settings)(command)
    return command


def recipe_of(options: Mapping[str, Any]) -> Recipe:
    return Recipe(**{name: options[name] for name in _FLAGS})


def was_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def lasting_flags(recipe: Recipe, data: DataOptions) -> dict[str, Any]:
    """What a model is made with once, for all the runs that resume it."""
    flags = dataclasses.asdict(recipe) | data.layout
    return {name: value for name, value in flags.items() if name not in _OF_THE_RUN + DIALECT}


def check_unchanged(flags: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        if (name not in _FLAGS or was_given(name)) and value != saved.get(name):
            before = f"had {saved[name]}" if saved.get(name) else "has no record of it"
            raise click.UsageError(
                f"--resume takes the model and its columns from its folder, which {before}. "
                f"Leave out {_flag(name)}, or train a new model."
            )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
