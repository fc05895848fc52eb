"""What the flags of the commands that train have in common."""

import click

POSITIVE = click.IntRange(1)

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the summary as one JSON object."
)
