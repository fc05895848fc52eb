"""What the flags of the commands that train have in common."""

import re

import click

POSITIVE = click.IntRange(1)

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the summary as one JSON object."
)


def step_range(_: click.Context, __: click.Parameter, given: str | None) -> tuple[int, int] | None:
    if given is None:
        return None
    steps = re.fullmatch(r"(\d+)[-:,](\d+)", given)
    if not steps or not 1 <= int(steps[1]) <= int(steps[2]):
        raise click.BadParameter(f"{given!r} is not a range of steps from 1 on, such as 10-20.")
    return int(steps[1]), int(steps[2])


def check_log_dir(folder: str) -> None:
    """TensorFlow writes there, and reads a URL in its own way."""
    from tf_ps.storage.replacing import check_writable

    if "://" not in folder:
        check_writable(f"{folder}/events", None)
